# A setting comes from its flag, else NIGHTLAB_<NAME>, else this file. These are the defaults.
version: 1

# Runs are compared only where these agree.
budget: 300       # seconds of training for each run
device: auto      # auto, cpu, cuda or mps
data:             # builtin, climbmix, tinystories or a path. Empty: climbmix on CUDA, else builtin
text_column:      # in JSONL, CSV and parquet. Empty: the one named text
num_shards: 10    # ClimbMix shards to train on
context:          # tokens in a row. Empty: 2048 on CUDA, else 512
vocabulary: 8192  # tokens in the trained tokenizer, or bytes: one token for each byte

seed:                # Empty: a fresh one for each run
line_price: 0.00002  # the gain in val_bpb that each added line of code must bring

agent: search     # search, claude, codex, chat, or cmd:COMMAND
model:            # Empty: the agent's own default
effort:           # how hard the model thinks, in the agent's own words: low, medium, high
agent_args:       # more arguments for claude or codex; for chat, more request fields as JSON
chat_url: https://api.openai.com/v1
agent_shares_device:  # yes: the agent thinks only between runs. Empty: yes for chat at this machine's address
input_price:      # dollars for a million tokens, for agents that report no cost
output_price:
max_cost:         # dollars that a night may spend

sandbox: on       # on or off
memory_limit:     # GB of RAM for a run. Empty: 90% of the machine's
disk_limit: 20    # GB that a run may write

# Seconds before a hung process is killed.
startup_limit: 600
scoring_limit: 600
agent_limit: 1800

cache: ~/.cache/nightlab   # prepared data and compiled code, shared between labs
download_workers: 8

# Many devices need the extra `ray`. See docs/clusters.md.
workers:        # experiments at a time. Empty: one, or on a cluster as many as it has room for
worker_cores:   # cores for each, on a CPU. Empty: an equal share of this machine's, or one on a cluster
ray:            # HOST:PORT of a Ray cluster to join
