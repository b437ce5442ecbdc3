"""What the gather kernel is asked for, and what it notes on the way."""

import ctypes

from diskreplay.jit.compiling import helper
from diskreplay.jit.operations import viewer
from diskreplay.structs import Address, Record, record

# Outputs that are copied: a leaf at the first or last row of the n-step window, or an observation.
FIRST, LAST, OBS, NEXT_OBS = range(4)
# Outputs that are computed.
RETURN32, RETURN64, FLAG, HAS_NEXT, DISCOUNT, IS_FIRST, STEP, ENV, EPISODE = range(4, 13)

CHUNK_ROWS = 256
WIDE_BYTES = 2048


@record
class Output(Record):
    kind: int
    leaf: int  # or, for FLAG, the link's bit
    size: int  # bytes a row
    depth: int
    # For a relabelled row: 0 reads it as usual, -1 gives zeros, and n reads leaf n - 1 of its goal's step.
    goal_leaf: int
    sources: Address  # scratch for the addresses of a chunk's frames
    target: Address


@record
class Request(Record):
    store: Address
    outputs: Address
    output_count: int
    row_bytes: int
    n_step: int
    gamma: float
    padded: int  # whether NO_ID stands for a row of zeros
    has_runs: int  # whether adjacent rows have adjacent bytes in every output
    reads_links: int  # whether any output depends on more than the row's own cell
    computes: int  # whether any output is not a copy
    goal_ids: Address  # for the chunk in hand, or 0
    # For cold reads: scratch for a chunk's spans, and how far behind a frame's address its span's lies.
    spans: Address
    span_offset: int
    direct: Address  # the record of direct reads, or 0
    start_reads: Address  # its two functions
    await_reads: Address
    lists_from: int  # unless 0, a copied output with rows this wide gets their frames' addresses instead


@record
class Span(Record):
    """Adjacent bytes of one array that a chunk needs."""

    start: Address
    stop: Address
    index: int  # of the first row of the chunk that needs it
    column: Address
    copy: Address  # where it is being read to, past the page cache, or 0
    pending: int


as_span = viewer(Span)
as_output = viewer(Output)
as_request = viewer(Request)
OUTPUT_BYTES, SPAN_BYTES = ctypes.sizeof(Output), ctypes.sizeof(Span)


@helper
def output_of(request: Request, number: int) -> Output:
    return as_output(request.outputs + number * OUTPUT_BYTES)


@helper
def is_listed(request: Request, output: Output) -> bool:
    return output.kind <= NEXT_OBS and 0 < request.lists_from <= output.size


@helper
def span_of(request: Request, number: int) -> Span:
    return as_span(request.spans + number * SPAN_BYTES)
