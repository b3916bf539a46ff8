apiVersion: v1
kind: Service
metadata:
  name: feedline-dispatcher
spec:
  selector: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: dispatcher}
  ports:
    - {name: grpc, port: 5050, targetPort: grpc}
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: feedline-dispatcher
spec:
  replicas: 1 # Never more. Ranks go on reading while it restarts.
  serviceName: feedline-dispatcher
  selector:
    matchLabels: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: dispatcher}
  template:
    metadata:
      labels: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: dispatcher}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dispatcher
          image: feedline
          command: [feedline, dispatcher]
          env:
            - {name: FEEDLINE_CREDENTIALS, value: /var/lib/feedline/key/cluster.pem}
            - {name: FEEDLINE_HOST, value: 0.0.0.0}
            - {name: FEEDLINE_HTTP_HOST, value: 0.0.0.0}
            - {name: FEEDLINE_HTTP_PORT, value: "8080"}
            - {name: FEEDLINE_WORK_DIR, value: /var/lib/feedline/journal}
          ports:
            - {name: grpc, containerPort: 5050}
            - {name: http, containerPort: 8080}
          # Over HTTP, as the kubelet's gRPC probes cannot present the key.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /var/lib/feedline/key, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: journal, mountPath: /var/lib/feedline/journal}
      volumes:
        - name: key
          # Readable through fsGroup. Feedline refuses a key with the default mode, 0644.
          secret: {secretName: feedline-key, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: journal
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
---
# The gRPC port asks for the key. The status page and the metrics do not.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: feedline-dispatcher
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: dispatcher}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
    - ports: [{port: http}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring} # Where Prometheus runs.
