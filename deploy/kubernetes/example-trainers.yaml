# Two ranks of one job. Your own trainers need the same two variables and the same Secret.
apiVersion: batch/v1
kind: Job
metadata:
  name: feedline-example
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0 # The example saves no state, so a rank cannot start again alone.
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: feedline
          command: [python, examples/shared_job.py, --rank, $(RANK), --ranks, "2"]
          env:
            - {name: FEEDLINE_CREDENTIALS, value: /var/lib/feedline/key/cluster.pem}
            - {name: FEEDLINE_ADDRESS, value: "feedline-dispatcher:5050"}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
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
      volumes:
        - name: key
          # Readable through fsGroup. Feedline refuses a key with the default mode, 0644.
          secret: {secretName: feedline-key, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
