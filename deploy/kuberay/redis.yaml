# For Ray's head (database 0, which must persist) and for Baton's routers (database 1).
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: baton-redis}
spec:
  serviceName: baton-redis
  selector:
    matchLabels: {app: baton-redis}
  template:
    metadata:
      labels: {app: baton-redis}
    spec:
      containers:
        - name: redis
          image: redis:8
          args: [--appendonly, "yes", --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: baton-redis, key: password}}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: baton-redis}
spec:
  selector: {app: baton-redis}
  ports:
    - {port: 6379}
