include "mlir/Pass/PassBase.td"

class SchedulePass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let dependentDialects = ["::shiplap::lap::LapDialect"];
}

def Configure : SchedulePass<"lap-configure"> {
  let summary = "Sets the link, the limits on buckets and on memory, and the target";
  let description = [{
    It writes the options that are given into `lap.link`, `lap.bucket_cap`,
    `lap.target` and `lap.memory_limit`, so that `shiplap-compile` follows them
    too. `-lap-schedule` and `-lap-compile` take the same options.
  }];
  let options = [
    Option<"latency", "latency", "std::string", "",
           "The seconds of an empty all-reduce">,
    Option<"bandwidth", "bandwidth", "std::string", "",
           "The bytes a second of a large all-reduce">,
    Option<"bucketCap", "bucket-cap", "int64_t", "0",
           "The most bytes in a bucket">,
    Option<"target", "target", "std::string", "",
           "The machine to generate code for">,
    Option<"memoryLimit", "memory-limit", "std::string", "",
           "The most bytes that a run may take">];
}

def OrderUpdates : SchedulePass<"lap-order-updates"> {
  let summary = "Moves a training step's collectives up, and its updates down";
  let description = [{
    An *update* is an op that follows from a collective on `shiplap.data`, as an
    optimizer's does. In a function that has any, each start on that group moves
    to just after the last op of the model that it needs. Updates go to the end,
    unless a start needs them. Starts without `lap.parameters` keep their order.
  }];
}

def OrderMessages : SchedulePass<"lap-order-messages"> {
  let summary = "Fits `lap.messages` to the function, and starts to follow it";
  let description = [{
    A plan may come from another graph. This pass drops the gradients that the
    function lacks, and puts off any bucket that needs a later collective. No
    cost enters that, so ranks that differ only in sizes get the same list.

    Each gradient then moves above the collectives that follow its bucket. Later
    passes keep that order, and `-plan-verify-messages` checks it.
  }];
}

def OrderBackward : SchedulePass<"lap-order-backward"> {
  let summary = "Computes each gradient at the time that helps the link most";
  let description = [{
    The ops that several gradients need, the activation chain, keep their order.
    The ops that serve one gradient run as soon as the chain has given their
    operands, which also frees those operands soonest. A partial result moves
    early only if it is smaller than what it frees.

    If the chain ends in a long transfer, a few of the last weight gradients are
    held back to run beside it. What they keep alive is limited to a quarter of
    the bytes of the function's arguments.
  }];
}

def FetchEarly : SchedulePass<"lap-fetch-early"> {
  let summary = "Starts an exchange of attention's keys as early as the link needs";
  let description = [{
    The starts of an exchange move up until enough ops run beside them. They pass
    no other collective of the model and no op that computes the keys, so mostly it
    is backward's fetch that moves. If that hides the fetch, the attention that
    stood beside it moves down, to run beside the gradients' return.

    The messages then hold their memory for longer. So a function with
    `lap.memory_limit` stays as it is.
  }];
}

def PlanBuckets : SchedulePass<"lap-plan-buckets"> {
  let summary = "Groups the gradients' all-reduces into buckets";
  let description = [{
    The cost model says when each gradient is ready, pricing attention by the
    tiles that its mask leaves. The planner makes several splits of that
    sequence: those whose last transfer ends soonest, and those with buckets of
    one size. It takes the one that loses least if the costs are wrong, by up to
    2 times for the speed of compute and 8 times for the latency. Gradients of
    different element types never share a bucket.

    `lap.messages`, if given, is followed as it stands.
  }];
}

def Overlap : SchedulePass<"lap-overlap"> {
  let summary = "Starts collectives early and waits for them late";
  let description = [{
    What a collective needs runs first, and then it starts. Its wait moves down
    to the first op that needs the result, and ops that do not need it fill the
    time that the transfer takes.

    A training step's updates come last, once every reduction has arrived and
    the model's own ops have run. A step that fails before then has written
    nothing.

    Starts, and calls that are not `pure`, keep their order. No collective is
    dropped or repeated.
  }];
}

def MarkOverlap : SchedulePass<"lap-mark-overlap"> {
  let summary = "Marks the ops that are expected to run beside a collective";
  let description = [{
    It plays the schedule on the cost model. An op during which the link is busy
    gets `lap.beside_collective`, and on a GPU leaves some SMs to NCCL. The rest
    take the whole GPU, even if a collective has yet to be waited for.

    An update is never marked. Its roundings could depend on the number of SMs,
    and all ranks must compute the same bits.

    The result of the replay is left on the function as `lap.modelled`: the
    nanoseconds of `compute`, and the `finish` of the last op or collective.
  }];
}
