# The Service is headless, so its name resolves to every ready replica and clients balance over them.
apiVersion: v1
kind: Service
metadata:
  name: rewarm-server
  namespace: rewarm
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: rewarm-server}
  ports:
    - {name: grpc, port: 7411}
    - {name: http, port: 7414}
    - {name: https, port: 7415}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rewarm-server
  namespace: rewarm
spec:
  maxUnavailable: 1
  # While Redis is down no replica is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: rewarm-server}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rewarm-server
  namespace: rewarm
spec:
  replicas: 3
  # gRPC resolves a name at most every 30 s. A faster rollout could leave a client only dead addresses.
  minReadySeconds: 60
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: rewarm-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewarm-server}
    spec:
      automountServiceAccountToken: false
      # Service link variables would start with REWARM_, and be mistaken for settings.
      enableServiceLinks: false
      # This covers the preStop sleep, the 5 s in which calls drain, and a margin.
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        runAsGroup: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: rewarm-server}
      containers:
        - name: server
          image: rewarm
          args:
            - rewarm-server
            - --listen=0.0.0.0:7411
            - --health-listen=0.0.0.0:7413
            # This port accepts a token only through `kubectl port-forward`.
            - --http-listen=0.0.0.0:7414
            # This port is for Prometheus, which needs a token to see the namespaces' metrics.
            - --https-listen=0.0.0.0:7415
            - --tls-cert=/etc/rewarm/tls/tls.crt
            - --tls-key=/etc/rewarm/tls/tls.key
            - --redis-password-file=/etc/rewarm/secrets/redis-password
            - --static-tokens=/etc/rewarm/secrets/tokens.toml
            - --data-dir=/var/lib/rewarm
          env:
            - name: REWARM_REDIS_URL
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: redis-url}
            - name: THUNDER_API_TOKEN
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: thunder-token, optional: true}
            # THUNDER_API_TOKEN requires this name, which must be unique on the Thunder account.
            - name: REWARM_DEPLOYMENT
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: deployment, optional: true}
            # With gateway.yaml, these replicas need the domain to answer GetSandboxUrl.
            - name: REWARM_GATEWAY_DOMAIN
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: gateway-domain, optional: true}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: health, containerPort: 7413}
            - {name: http, containerPort: 7414}
            - {name: https, containerPort: 7415}
          # The kubelet's gRPC probes do not support TLS, so they use a port that serves only health.
          startupProbe:
            grpc: {port: 7413, service: liveness}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7413}
            periodSeconds: 2
            timeoutSeconds: 2
          # Liveness passes while Redis is down, because a restart would not fix that.
          livenessProbe:
            grpc: {port: 7413, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Wait for the address to leave DNS, so that disconnected clients do not resolve it again.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/rewarm/tls, readOnly: true}
            - {name: secrets, mountPath: /etc/rewarm/secrets, readOnly: true}
            # The data folder must be writable, and hold the same admin token on every replica.
            - {name: data, mountPath: /var/lib/rewarm}
            - name: secrets
              mountPath: /var/lib/rewarm/admin.token
              subPath: admin.token
              readOnly: true
      volumes:
        - name: tls
          secret: {secretName: rewarm-server-tls, defaultMode: 0440}
        - name: secrets
          secret: {secretName: rewarm-server, defaultMode: 0440}
        - name: data
          emptyDir: {}
