apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - server.yaml
  - worker.yaml
  - agent.yaml
  # Uncomment the next line to serve sandboxes' URLs.
  # - gateway.yaml
images:
  # Set newName to where you have pushed the image.
  - name: rewarm
    newName: rewarm
    newTag: 0.2.0
