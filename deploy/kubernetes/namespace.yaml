apiVersion: v1
kind: Namespace
metadata:
  name: rewarm
  labels:
    # The worker is privileged, and the agent mounts a folder of the node.
    pod-security.kubernetes.io/enforce: privileged
