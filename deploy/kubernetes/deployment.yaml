apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotline
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels: { app.kubernetes.io/name: slotline }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 } # A rollout needs one spare GPU.
  progressDeadlineSeconds: 2100
  template:
    metadata:
      labels: { app.kubernetes.io/name: slotline }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # The pause in preStop, then SLOTLINE_DRAIN_SECONDS, then time to flush telemetry.
      terminationGracePeriodSeconds: 145
      automountServiceAccountToken: false
      enableServiceLinks: false # or each Service named slotline-* would add SLOTLINE_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: slotline
          image: slotline
          env:
            - { name: SLOTLINE_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct }
            - { name: SLOTLINE_HTTP, value: "0.0.0.0:8000" }
            - { name: SLOTLINE_DRAIN_SECONDS, value: "120" }
            - { name: SLOTLINE_LOG_FORMAT, value: json }
            - name: HF_TOKEN # for a gated model
              valueFrom:
                secretKeyRef: { name: huggingface, key: token, optional: true }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
          # The server listens before it loads, and is alive, though not ready, while it loads or drains.
          startupProbe: # up to 30 minutes to download and load the model
            grpc: { port: 50051 }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: { port: 50051, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # Keep serving until every proxy has heard that the pod is leaving.
              exec: { command: [sleep, "10"] }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 } # A CPU limit would pause the thread that feeds the GPU.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /cache/models }
            - { name: kernels, mountPath: /cache/kernels }
            - { name: tmp, mountPath: /tmp }
      volumes: # With a shared claim for the first two, a new pod neither downloads nor compiles.
        - { name: models, emptyDir: {} }
        - { name: kernels, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
