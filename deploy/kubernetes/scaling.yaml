# It needs an adapter, such as prometheus-adapter, that offers the metric through custom.metrics.k8s.io.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: slotline
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: slotline }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: slotline_requests_waiting }
        target: { type: AverageValue, averageValue: "8" }
    # An empty queue does not mean that a replica can go: the others must have room for its requests.
    - type: Pods
      pods:
        metric: { name: slotline_kv_utilization }
        target: { type: AverageValue, averageValue: 700m }
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slotline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: slotline }
