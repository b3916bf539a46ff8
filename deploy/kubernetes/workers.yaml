apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline-worker
spec: # With no replicas, so that applying it again does not undo the autoscaler's work.
  selector:
    matchLabels: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: worker}
    spec:
      terminationGracePeriodSeconds: 20 # On SIGTERM a worker drains for up to 10 s.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: feedline
          command: [feedline, worker]
          env:
            - {name: FEEDLINE_CREDENTIALS, value: /var/lib/feedline/key/cluster.pem}
            - {name: FEEDLINE_DISPATCHER, value: "feedline-dispatcher:5050"}
            - {name: FEEDLINE_HOST, value: 0.0.0.0}
            - {name: FEEDLINE_HTTP_HOST, value: 0.0.0.0}
            - {name: FEEDLINE_HTTP_PORT, value: "8080"}
            - name: FEEDLINE_ADVERTISE_HOST # Trainers read from each pod, and not from a Service.
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: FEEDLINE_PROCESSES
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # Not /readyz: workers must outlast a restart of the dispatcher.
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # One executor for each CPU. Keep averageValue in autoscaler.yaml the same.
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /var/lib/feedline/key, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: key
          # Readable through fsGroup. Feedline refuses a key with the default mode, 0644.
          secret: {secretName: feedline-key, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: feedline-worker
spec:
  maxUnavailable: 25% # Rounded up, so that a lone worker does not hold up a node's upkeep.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: worker}
