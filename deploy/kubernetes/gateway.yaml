# Optional: server replicas that serve only sandboxes' URLs. See docs/deployment.md.
apiVersion: v1
kind: Service
metadata:
  name: rewarm-gateway
  namespace: rewarm
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: rewarm-gateway}
  ports:
    - {name: gateway, port: 443, targetPort: 7416}
---
# Prometheus finds these replicas here. It must scrape them too, since any replica can be the leader.
apiVersion: v1
kind: Service
metadata:
  name: rewarm-gateway-metrics
  namespace: rewarm
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: rewarm-gateway}
  ports:
    - {name: https, port: 7415}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rewarm-gateway
  namespace: rewarm
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: rewarm-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewarm-gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        runAsGroup: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: rewarm
          # Any replica can be the leader, so repeat here each setting that you add to server.yaml.
          # The API stays on loopback, which is its default.
          args:
            - rewarm-server
            - --gateway-listen=0.0.0.0:7416
            - --gateway-tls-cert=/etc/rewarm/gateway-tls/tls.crt
            - --gateway-tls-key=/etc/rewarm/gateway-tls/tls.key
            - --http-listen=0.0.0.0:7414
            - --https-listen=0.0.0.0:7415
            - --tls-cert=/etc/rewarm/tls/tls.crt
            - --tls-key=/etc/rewarm/tls/tls.key
            - --redis-password-file=/etc/rewarm/secrets/redis-password
            - --admin-token-file=/etc/rewarm/secrets/admin.token
            - --static-tokens=/etc/rewarm/secrets/tokens.toml
            - --data-dir=/var/lib/rewarm
          env:
            # Write it as https://DOMAIN. Without the scheme, URLs would name port 7416.
            - name: REWARM_GATEWAY_DOMAIN
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: gateway-domain}
            - name: REWARM_REDIS_URL
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: redis-url}
            - name: THUNDER_API_TOKEN
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: thunder-token, optional: true}
            - name: REWARM_DEPLOYMENT
              valueFrom:
                secretKeyRef: {name: rewarm-server, key: deployment, optional: true}
          ports:
            - {name: http, containerPort: 7414}
            - {name: https, containerPort: 7415}
            - {name: gateway, containerPort: 7416}
          startupProbe:
            httpGet: {port: 7414, path: /healthz}
            periodSeconds: 2
            failureThreshold: 150
          # No probe uses /readyz. It fails while Redis is down, when a gateway still serves running sandboxes.
          livenessProbe:
            httpGet: {port: 7414, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Wait for the load balancer to stop sending new connections.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: gateway-tls, mountPath: /etc/rewarm/gateway-tls, readOnly: true}
            - {name: tls, mountPath: /etc/rewarm/tls, readOnly: true}
            - {name: secrets, mountPath: /etc/rewarm/secrets, readOnly: true}
            - {name: data, mountPath: /var/lib/rewarm}
      volumes:
        - name: gateway-tls
          secret: {secretName: rewarm-gateway-tls, defaultMode: 0440}
        - name: tls
          secret: {secretName: rewarm-server-tls, defaultMode: 0440}
        - name: secrets
          secret: {secretName: rewarm-server, defaultMode: 0440}
        - name: data
          emptyDir: {}
