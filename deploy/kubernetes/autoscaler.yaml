apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: feedline-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: feedline-worker}
  minReplicas: 1 # A job's need is measured on its executors.
  maxReplicas: 32
  metrics:
    - type: External
      external:
        metric:
          name: feedline_wanted_executors
        # The metric is a total, so pods = ceil(wanted / executors in a pod). A target of type Value
        # would multiply the present pods by that ratio, again and again.
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown:
      # A pause for evaluation or a checkpoint should not cost a job its workers and their caches.
      stabilizationWindowSeconds: 600
      policies:
        - {type: Percent, value: 25, periodSeconds: 60}
