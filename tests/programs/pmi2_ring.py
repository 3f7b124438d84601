"""Speaks PMI-2 on the wire: prints what the next rank put, and what its node's first rank did."""

import os
import re
import socket

wire = socket.socket(fileno=int(os.environ["PMI_FD"])).makefile("rwb")


def ask(request):
    wire.write(f"{len(request):6}{request}".encode())
    wire.flush()
    text = wire.read(int(wire.read(6))).decode()
    reply = dict(re.findall(r"([^=;]+)=((?:[^;]|;;)*);", text))
    assert (reply["cmd"], reply["rc"]) == (f"{request[4:].split(';')[0]}-response", "0"), reply
    return reply


wire.write(b"cmd=init pmi_version=2 pmi_subversion=0\n")
wire.flush()
assert b"pmi_version=2" in wire.readline()
me = ask("cmd=fullinit;threaded=FALSE;")
rank, size = int(me["rank"]), int(me["size"])
ask(f"cmd=kvs-put;key=card{rank};value=a;;b={rank};")
ask("cmd=kvs-fence;")
assert ask("cmd=kvs-get;key=absent;")["found"] == "FALSE"
if os.environ["SLURM_LOCALID"] == "0":
    ask(f"cmd=info-putnodeattr;key=first;value={rank};")
print(
    ask(f"cmd=kvs-get;srcid=-1;key=card{(rank + 1) % size};")["value"],
    ask("cmd=info-getnodeattr;key=first;wait=TRUE;")["value"],
    ask("cmd=info-getjobattr;key=PMI_process_mapping;")["value"],
)
ask("cmd=finalize;")
