# A Ray cluster for lm_assets. It has never been run. See clusters.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: lm-assets
spec:
  rayVersion: "2.61.0"  # The version in the image.
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # The head runs Dagster, and takes no tasks.
      disable-usage-stats: "true"
    template:
      spec:
        securityContext:
          fsGroup: 100  # So that the image's user can write to the project's volume.
        containers:
          - name: head
            image: registry.example/lm-assets:1
            workingDir: /project
            envFrom:
              - secretRef: {name: lm-assets-storage}
            resources:
              requests: {cpu: "4", memory: 32Gi}
              limits: {cpu: "4", memory: 32Gi}
            volumeMounts:
              - {name: project, mountPath: /project}
        volumes:
          - name: project
            persistentVolumeClaim: {claimName: lm-assets-project}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: registry.example/lm-assets:1
              envFrom:
                - secretRef: {name: lm-assets-storage}
              env:
                - {name: LM_ASSETS_CACHE, value: /cache}
              resources:
                requests: {cpu: "32", memory: 200Gi, nvidia.com/gpu: 4}
                limits: {cpu: "32", memory: 200Gi, nvidia.com/gpu: 4}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - name: cache
              emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lm-assets-project
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 500Gi}
