# The nodes for baton.yaml: a head, two routers, and one node of 8 H200 for each pool.
# UNTRIED on Kubernetes; it fits KubeRay's and Kubernetes' schemas.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: baton-ray}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  gcsFaultToleranceOptions:
    redisAddress: baton-redis:6379
    redisPassword:
      valueFrom: {secretKeyRef: {name: baton-redis, key: password}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        volumes: &volumes
          - {name: settings, secret: {secretName: baton}}
          # Weights and compiled kernels outlive the pod.
          - {name: cache, hostPath: {path: /var/cache/baton, type: DirectoryOrCreate}}
          - {name: shm, emptyDir: {medium: Memory}}
        containers:
          - &node
            name: ray
            image: baton
            env:
              - {name: HF_HOME, value: /cache/models}
              # Longer than a head's restart, and than router.drain_s.
              - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
              - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "90"}
            volumeMounts:
              - {name: settings, mountPath: /etc/baton, readOnly: true}
              - {name: cache, mountPath: /cache}
              - {name: shm, mountPath: /dev/shm}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: router
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {labels: pool=router}
      template:
        spec:
          terminationGracePeriodSeconds: 90
          volumes: *volumes
          containers:
            - <<: *node
              ports:
                - {name: grpc, containerPort: 50051}
                - {name: http, containerPort: 8000}
              # KubeRay adds a liveness probe of the node. Baton's supervisor replaces a hung router.
              readinessProbe:
                httpGet: {path: /health/ready, port: http}
                periodSeconds: 2
              lifecycle: &drain
                preStop:
                  exec:
                    # Baton then moves the node's streams away.
                    command:
                      - bash
                      - -c
                      - ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message stopping; sleep 45
    - groupName: prefill
      replicas: 1
      minReplicas: 0
      maxReplicas: 512
      rayStartParams: {labels: pool=prefill}
      template: &gpu-pod
        spec:
          terminationGracePeriodSeconds: 90
          volumes: *volumes
          containers:
            - <<: *node
              lifecycle: *drain
              securityContext:
                capabilities: {add: [IPC_LOCK]}
              resources:
                # The RDMA resource is named by your device plugin. Memory covers store.bytes.
                limits: {cpu: "64", memory: 768Gi, nvidia.com/gpu: "8", rdma/ib: "1"}
    - groupName: decode
      replicas: 1
      minReplicas: 0
      maxReplicas: 512
      rayStartParams: {labels: pool=decode}
      template: *gpu-pod
---
apiVersion: v1
kind: Service
metadata: {name: baton}
spec:
  selector: {ray.io/cluster: baton-ray, ray.io/group: router}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: http, port: 8000}
---
# Submits the supervisor, and again whenever it fails: until the nodes have come, or to adopt the cluster.
apiVersion: batch/v1
kind: Job
metadata: {name: baton-up}
spec:
  backoffLimit: 1000000
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: submit
          image: baton
          command: [ray, job, submit, --address, "http://baton-ray-head-svc:8265", --, baton, up, /etc/baton/baton.yaml]
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: baton-ray, key: auth_token}}
