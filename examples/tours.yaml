env: {name: "tours:Tour", config: {cities: 20}}
algorithm: {network: set}
run: {steps: 4_000_000}
