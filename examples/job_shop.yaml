env: {name: "job_shop:JobShop", config: {instance: ta01}}
algorithm: {network: set}
run: {steps: 12_000_000, metric: "min:makespan"}
