"""What the forms refer to. A program gets only the definitions that it names."""

import ast

_MODULE = """
import argparse
import array
import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import fractions
import functools
import heapq
import io
import itertools
import json
import math
import numbers
import operator
import pickle
import queue
import random
import statistics
import threading
import types
import weakref
import numpy as np
import torch
from torch import nn

def fields():
    return {'i': 1, 'f': 0.25, 'b': False, 't': torch.ones(3)}

def filled(holder):
    for name, value in fields().items():
        setattr(holder, name, value)
    return holder

class Box:
    def __init__(self):
        filled(self)
    def itself(self):
        return self

class Ring(list):
    pass

class Table(dict):
    pass

@dataclasses.dataclass
class Record:
    i: int
    f: float
    b: bool
    t: torch.Tensor

class Slotted:
    __slots__ = ('i', 'f', 'b', 't')

def stored(name):
    return property(lambda self: self.store[name], lambda self, v: self.store.update({name: v}))

class Wrapped:
    i, f, b, t = map(stored, 'ifbt')
    def __init__(self):
        self.store = fields()

class Forwarding:
    def __init__(self):
        vars(self)['store'] = fields()
    def __getattr__(self, name):
        if name not in vars(self).get('store', ()):
            raise AttributeError(name)
        return self.store[name]
    def __setattr__(self, name, value):
        self.store[name] = value

@filled
def tagged():
    pass

@filled
class Shared:
    pass

class Mode(enum.Enum):
    FAST, SLOW = 1, 2
    def __init__(self, _):
        filled(self)

class Level(enum.IntEnum):
    LOW, MIDDLE, HIGH = 0, 1, 2

GLOBAL = Box()
VARIABLE = contextvars.ContextVar('box', default=Box())
TICKS = 0
Pair = collections.namedtuple('Pair', 'low high')

@dataclasses.dataclass(order=True, frozen=True)
class Point:
    x: int
    y: int

@dataclasses.dataclass
class Checked:
    value: int
    def __post_init__(self):
        if isinstance(self.value, int) and self.value < 0:
            self.value = 0

class Implicit:
    def __init__(self, n):
        self.n = n
    @property
    def kind(self):
        return 2 if isinstance(self.n, float) else 1 if type(self.n) is int else 0
    @property
    def whole(self):
        return int(self.n)
    def __getitem__(self, at):
        return max(self.n, at)
    def __add__(self, other):
        return self.n + other if other > 0 else len(str(other))
    def __getattr__(self, name):
        if name != 'missing':
            raise AttributeError(name)
        return round(self.n / 2)
    def __len__(self):
        return self.n
    def __bool__(self):
        return self.n > 1
    def __contains__(self, other):
        return (other > self.n) is True
    def __iter__(self):
        yield from (self.n, int(self.n > 0))

class Forgiving:
    def __enter__(self):
        return self
    def __exit__(self, kind, error, trace):
        return kind is ValueError

@contextlib.contextmanager
def forgiving():
    try:
        yield
    except ValueError:
        pass

class Lazy:
    made = 0
    @functools.cached_property
    def value(self):
        self.made += 1
        return torch.ones(3) * self.made

class Smoother:
    def __init__(self):
        self.mean, self.calls = torch.zeros(3), 0
    def hook(self, module, args, out):
        self.mean = self.mean * 0.5 + out
        return self.mean * 1
    def count(self, by=1):
        self.calls += by
        return self.calls

class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, kinds, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            return result * 2 if func.__name__ in ('mul', '__mul__') else result

def validate(n):
    if n < 1:
        raise ValueError('too small')

def tick():
    global TICKS
    TICKS += 1
    return TICKS

def dispatching():
    function = functools.singledispatch(lambda n: 0)
    function.register(int, lambda n: 1)
    function.register(float, lambda n: 2)
    return function

by_type = dispatching()

@functools.cache
def memoised(n):
    return n * n + 1

def enclosing(value):
    return lambda: value

def averaging():
    total = 0.0
    def average(value):
        nonlocal total
        total = total * 0.5 + value
        return total
    return average

def summing():
    total = 0.0
    while True:
        total += yield total

def started(generator):
    next(generator)
    return generator

def alternating(function):
    @functools.wraps(function)
    def wrapper(x):
        wrapper.last = function(x) if wrapper.calls % 2 == 0 else wrapper.last
        wrapper.calls += 1
        return wrapper.last * 1
    wrapper.calls = 0
    return wrapper

def linear():
    layer = nn.Linear(3, 3).requires_grad_(False)
    layer.weight.copy_(torch.eye(3).roll(1, 0))
    filled(layer.bias.fill_(0.5))
    return layer

def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(Smoother().hook)
    return layer

def prehooked():
    def hook(calls, module, args):
        calls[0] += 1
        return args[0] + calls[0]
    layer = nn.Identity()
    layer.register_forward_pre_hook(functools.partial(hook, [0]))
    return layer

def holding(queue, item):
    queue.put(item)
    return queue

@contextlib.contextmanager
def nesting(model):
    model.depth += 2
    yield
    model.depth -= 1
"""

_ATTRIBUTES = """
self.count = 0
self.level = 0.0
self.flag = False
self.total = torch.zeros(3)
self.mixed = 0
self.namespace = argparse.Namespace(**fields())
self.simple = types.SimpleNamespace(**fields())
self.ring = filled(Ring([1]))
self.table = filled(Table(a=1))
self.record = Record(**fields())
self.slotted = filled(Slotted())
self.local = filled(threading.local())
self.wrapped = Wrapped()
self.forwarding = Forwarding()
self.getter = Box().itself
self.partial = functools.partial(Box.itself, Box())
self.weak = weakref.ref(GLOBAL)
self.error = filled(ValueError())
self.chain = collections.ChainMap({}, fields())
self.user_dict = collections.UserDict(fields())
self.ordered = collections.OrderedDict(fields())
self.nested = (fields(), 1)
self.proxy = types.MappingProxyType({'inner': Box()})
self.cached = functools.cache(Box)
self.closure = enclosing(Box())
self.defaulted = lambda box=Box(): box
self.counter = collections.Counter()
self.defaults = collections.defaultdict(int)
self.array = array.array('q', [0])
self.octets = bytearray(1)
self.layer = linear()
self.hooked = hooked()
self.prehooked = prehooked()
self.shared_array = np.zeros(3, np.float32)
self.shared_tensor = torch.from_numpy(self.shared_array)
self.numbers = itertools.count()
self.generator = (n * n for n in range(1000))
self.cycle = itertools.cycle([1, 2, 3, 4, 5])
self.ticker = iter(range(1000)).__next__
self.bump = Smoother().count
self.bump_by_two = functools.partial(Smoother().count, by=2)
self.rotating = collections.OrderedDict.fromkeys([1, 2, 3])
self.plain_order = {0: 1, 1: 2}
self.queue = holding(queue.Queue(), 0)
self.heap = [0, 1, 2]
self.ranked = [0, 2]
self.window = collections.deque([0.0], maxlen=3)
self.votes = []
self.history = []
self.seen = set()
self.python_random = random.Random(0)
self.text = io.StringIO()
self.event = threading.Event()
self.recent_cache = functools.lru_cache(1)(lambda n: n)
self.workspace = functools.cache(lambda n: torch.zeros(n))
self.running = started(summing())
self.average = averaging()
self.every_other = alternating(lambda x: x * 2)
self.doubling = torch.ones(3).as_subclass(Doubling)
self.lazy = Lazy()
self.loads = [torch.zeros(()), torch.ones(())]
self.mode = Mode.SLOW
self.word = ''
self.pair = Pair(0, 1)
self.action = abs
self.depth = 0
self.nesting = functools.partial(nesting, self)
self.events = collections.deque(maxlen=8)
self.ballots = collections.deque(maxlen=12)
self.frames = collections.deque(maxlen=5)
self.points = collections.deque(maxlen=6)
self.tokens = []
self.scores = [0.0, -1.0]
self.members = set()
self.ages = {}
self.tracks = [None] * 4
self.best = None
self.waiting = torch.zeros(0)
self.gain0 = torch.tensor([1.0, 2.0, 3.0])
self.gain1 = torch.tensor([0.5, 0.0, -1.0])
"""


def _name(statement):
    match statement:
        case ast.Import([alias]) | ast.ImportFrom(_, [alias]):
            return alias.asname or alias.name
        case ast.Assign([target]):
            return ast.unparse(target)
    return statement.name


def _by_name(source):
    return {_name(statement): ast.unparse(statement) for statement in ast.parse(source).body}


MODULE, ATTRIBUTES = _by_name(_MODULE), _by_name(_ATTRIBUTES)
LOCALS = _by_name("i = int(x[0])\nf = x[1].item()\nb = x[2].item() > 0\nt = x * 2")
CLASS = {"Settings": "Settings = Box()"}
