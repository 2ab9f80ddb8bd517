"""The kinds of cut that the trace, the passes and the partition make. A layer names its own."""

from aotc.ir.plan import Cut

HOST_READ = Cut("reads a value on the host", movable=True)
HOST_VALUE = Cut("takes a value that was read on the host", movable=True)
DATA_SIZE = Cut("its result's size depends on data", movable=True)
ON_HOST = Cut("works on a CPU tensor", movable=True)
IN_PLACE = Cut("changes or views a tensor that is changed in place", movable=True)
INDEX = Cut("indexes or divides by data, which compiled code would not check", movable=True, replayable=True)
NO_CODE = Cut("Inductor has no native code for it", movable=True)
INEXACT = Cut("Inductor's code for it can give another result than torch's", movable=True, replayable=True)
ATTENDS = Cut("attention", replayable=True)
VIEW = Cut("only makes a view", replayable=True)
LAYOUT = Cut("permutes a tensor, so that it keeps its layout across a cut", replayable=True)
SIZE = Cut("passes a size to a piece", replayable=True)
SHARED = Cut("makes a view whose memory matters")
CUSTOM = Cut("custom op")
COLLECTIVE = Cut("collective")
RANDOM = Cut("draws random numbers")
NAMED = Cut("named in the recipe")
