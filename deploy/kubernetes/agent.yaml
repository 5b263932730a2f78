# The agent reloads when agent.toml changes. Its programs run in its container.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rewarm-agent
  namespace: rewarm
data:
  agent.toml: |
    health_check = "/etc/rewarm/config/check-disk"
  check-disk: |
    #!/bin/sh
    # Fails once the node's disk is full or read-only.
    exec dd if=/dev/zero of=/var/lib/rewarm/agent/probe bs=4k count=1 conv=fsync status=none
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rewarm-agent
  namespace: rewarm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rewarm-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewarm-agent}
    spec:
      nodeSelector: {rewarm/pool: default}
      tolerations:
        - {key: rewarm/pool, operator: Exists}
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: agent
          image: rewarm
          args:
            - rewarm-agent
            - --server=rewarm-server.rewarm.svc:7411
            - --ca-cert=/etc/rewarm/secrets/ca.crt
            - --token-file=/etc/rewarm/secrets/token
            - --pool=default
            - --data-dir=/var/lib/rewarm/agent
            - --config=/etc/rewarm/config/agent.toml
          env:
            - name: REWARM_MACHINE_ID
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          securityContext:
            # The kubelet creates the data folder with root as its owner.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/rewarm/secrets, readOnly: true}
            - {name: config, mountPath: /etc/rewarm/config, readOnly: true}
            - {name: data, mountPath: /var/lib/rewarm/agent}
      volumes:
        - name: secrets
          secret: {secretName: rewarm-agent, defaultMode: 0400}
        - name: config
          configMap: {name: rewarm-agent, defaultMode: 0555}
        # The data is on the node, so that init scripts run once per boot and not once per pod.
        - name: data
          hostPath: {path: /var/lib/rewarm/agent, type: DirectoryOrCreate}
