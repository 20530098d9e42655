"""A perceptron in the CPU's vector instructions."""
