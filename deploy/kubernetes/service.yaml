# For a mesh, which balances each call. Without one, a connection and all its calls stay on one pod.
apiVersion: v1
kind: Service
metadata:
  name: slotline
spec:
  selector: { app.kubernetes.io/name: slotline }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc }
    - { name: http, port: 8000, targetPort: http, appProtocol: http }
---
# For a proxy or a client that balances over the pods' own addresses: dns:///slotline-pods:50051
apiVersion: v1
kind: Service
metadata:
  name: slotline-pods
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: slotline }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc }
