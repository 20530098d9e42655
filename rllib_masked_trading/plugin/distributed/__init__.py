"""What training over several processes and hosts needs: room, GPUs and links for gradients."""
