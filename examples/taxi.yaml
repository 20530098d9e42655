# masked-trading train examples/taxi.yaml --out runs/taxi && masked-trading serve runs/taxi
env:
  name: Taxi-v3
run:
  steps: 200_000
