# A config file as version 1 has it. Every later release must read it.
version: 1
model: org/1.10
Port: "8000"
max_model_len: 8K
--disable-radix-cache: yes
async-scheduling: true
host: null
cuda-graph-bs: [1, 2, 4]
hf-overrides:
  rope_theta: 5
chat-template: |
  é {{ messages }}
