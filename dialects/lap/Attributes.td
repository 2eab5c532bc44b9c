#ifndef SHIPLAP_LAP_ATTRIBUTES
#define SHIPLAP_LAP_ATTRIBUTES

include "dialects/lap/Base.td"

class Lap_Attr<string name, string word> : AttrDef<Lap_Dialect, name> {
  let mnemonic = word;
}

def Lap_TargetAttr : Lap_Attr<"Target", "target"> {
  let summary = "The machine to generate code for";
  let description = [{
    One of `cpu` (the compiling machine's), `cpu-avx2`, `cpu-avx512`, `sm_80`,
    `sm_86`, `sm_89`, `sm_90a`, `sm_100` and `sm_120`.

    ```mlir
    lap.target = #lap.target<"sm_90a">
    ```
  }];
  let parameters = (ins StringRefParameter<>:$name);
  let assemblyFormat = "`<` $name `>`";
  let genVerifyDecl = 1;
}

def Lap_KernelAttr : Lap_Attr<"Kernel", "kernel"> {
  let summary = "A family of GPU kernels, and its settings";
  let description = [{
    Without it, an op gets the first family in this table that takes it. Each
    setting is optional. A size is an upper limit, and a kernel takes less if it
    must. A CPU ignores the attribute.

    | Op | Family | Settings |
    |---|---|---|
    | Attention | `wgmma` | `columns` in a tile, `stages` of tiles that are loaded ahead, `tickets` (blocks take masked tasks from a counter), `section_mib` (the L2 cache that the heads which run together may fill) |
    | | `mma.sync` | `columns`, `warps` along a block's rows, `shared_kib` of a block, `five_matmuls` (the backward pass adds to the query's gradient atomically), `split_tiles` (a block splits each `f32` tile once), `section_mib` |
    | | `call` | `method`, from 0 to 2, which is added to the number in `lap.call` |
    | Grouped matmul | `mma.sync` | |
    | Matmul | `separate` | A kernel computes the GELU or the bias's gradient that follows |
    | | `epilogue` | cuBLASLt does |
    | Fusion, scatter | `loops` | `row_cache_kib` (the shared memory that holds a long row), `parts` (the blocks of a kernel that reduces rows and sums columns) |

    ```mlir
    lap.kernel = #lap.kernel<"wgmma", columns = 128, stages = 2>
    ```
  }];
  let parameters = (ins StringRefParameter<>:$family,
                        "::mlir::DictionaryAttr":$settings);
  let extraClassDeclaration = [{
    /// With no settings.
    static KernelAttr get(::mlir::MLIRContext *context, ::llvm::StringRef family);
    KernelAttr with(::llvm::StringRef name, int value) const;
    int lookup(::llvm::StringRef name, int otherwise) const;
  }];
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def Lap_LinkAttr : Lap_Attr<"Link", "link"> {
  let summary = "The cost of communication";
  let description = [{
    An all-reduce takes `latency + bytes / bandwidth` seconds. When the function
    begins, earlier ones keep the link busy for `backlog` seconds. Every entry
    is optional. It holds for each group that has no link of its own.

    ```mlir
    lap.link = #lap.link<latency = 1.0e-4, bandwidth = 1.0e9>
    ```
  }];
  let parameters = (ins OptionalParameter<"::mlir::FloatAttr">:$latency,
                        OptionalParameter<"::mlir::FloatAttr">:$bandwidth,
                        OptionalParameter<"::mlir::FloatAttr">:$backlog);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Lap_MachineAttr : Lap_Attr<"Machine", "machine"> {
  let summary = "The cost of compute";
  let description = [{
    The speed of matmul in `f32` and in 16 bits, that of memory in bytes a
    second, and the least time of an op in seconds. Every entry is optional.

    ```mlir
    lap.machine = #lap.machine<flops = 1.0e11, half_flops = 1.0e11,
                               bandwidth = 1.0e10, launch = 2.0e-6>
    ```
  }];
  let parameters = (ins OptionalParameter<"::mlir::FloatAttr">:$flops,
                        OptionalParameter<"::mlir::FloatAttr">:$half_flops,
                        OptionalParameter<"::mlir::FloatAttr">:$bandwidth,
                        OptionalParameter<"::mlir::FloatAttr">:$launch);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Lap_GradientAttr : Lap_Attr<"Gradient", "gradient"> {
  let summary = "Marks a result as a parameter's gradient";
  let description = [{
    The function gives its mean over the ranks, or with `sum` its sum: that
    suits a gradient that is already divided.

    ```mlir
    lap.gradient = #lap.gradient<"fc.weight">
    ```
  }];
  let parameters = (ins "::mlir::StringAttr":$parameter,
      DefaultValuedParameter<"::shiplap::lap::Reduction",
                             "::shiplap::lap::Reduction::Mean">:$reduction);
  let assemblyFormat = "`<` $parameter (`,` $reduction^)? `>`";
  let genVerifyDecl = 1;
}

def Lap_GroupAttr : Lap_Attr<"Group", "group"> {
  let summary = "A group of ranks, and this rank's place in it";
  let description = [{
    A function must declare the groups that it is sharded over. Its collectives
    may name others too. If the size and the rank are symbols, one module serves
    all ranks of a group of any size. The link is optional.

    ```mlir
    lap.groups = [#lap.group<"shiplap.data", size = <8>, rank = <3>>,
                  #lap.group<"model", size = <s2>, rank = <s3>,
                             link = <bandwidth = 2.0e11>>]
    ```
  }];
  let parameters = (ins "::mlir::StringAttr":$name, Lap_SizeAttr:$size,
                        Lap_SizeAttr:$rank, OptionalParameter<"LinkAttr">:$link);
  let assemblyFormat = "`<` $name `,` struct($size, $rank, $link) `>`";
  let genVerifyDecl = 1;
}

def Lap_ShardedAttr : Lap_Attr<"Sharded", "sharded"> {
  let summary = "Marks a tensor of which each rank of a group keeps a share";
  let description = [{
    The dimension is cut as `torch.chunk` cuts it. The argument or result is
    written with its whole shape. `-lap-shard` gives it that of this rank's share,
    and notes the dimension's whole size after `of`.

    ```mlir
    lap.sharded = #lap.sharded<"shiplap.data", dim 0>
    ```
  }];
  let parameters = (ins "::mlir::StringAttr":$group, "unsigned":$dim,
                        OptionalParameter<"SizeAttr">:$of);
  let assemblyFormat = "`<` $group `,` `dim` $dim (`of` $of^)? `>`";
}

def Lap_TokensAttr : Lap_Attr<"Tokens", "tokens"> {
  let summary = "Marks attention whose sequence is spread over a group of ranks";
  let description = [{
    The op has this rank's share of the queries, and `queries` is their whole
    length. Likewise for `keys`; without that, it has all of them. Its regions, its
    block map and its dropout go by positions in the whole. A capture is whole too,
    unless it is only read at the query and is as long as this rank's share there.
    The gradient of what is whole is this rank's term.

    Without `block`, shares are cut as `torch.chunk` cuts them. With it, the sequence
    is cut into two chunks for each of the N ranks, of whole blocks and as equal as
    those allow. Rank r has the chunks r and 2N - 1 - r, which balances a causal mask.

    `shifts` has an entry for each rank but the first, and needs a constant rank. The
    two borders between that rank and the one before it lie so many blocks later. That
    changes no rank's number of tokens.

    ```mlir
    lap.tokens = #lap.tokens<"context", queries = <s0>, keys = <s0>, block = 64>
    ```
  }];
  let parameters = (ins "::mlir::StringAttr":$group, Lap_SizeAttr:$queries,
                        OptionalParameter<"SizeAttr">:$keys,
                        OptionalParameter<"unsigned">:$block,
                        OptionalParameter<"SizesAttr">:$shifts);
  let assemblyFormat = "`<` $group `,` struct($queries, $keys, $block, $shifts) `>`";
}

def Lap_MessagesAttr : Lap_Attr<"Messages", "messages"> {
  let summary = "The order in which a function's collectives start";
  let description = [{
    Ranks whose sizes differ would each plan another order, and then hang. So one
    rank plans it, and all compile with this attribute.

    A list of parameters is a bucket of their gradients. A name that stands alone
    in several buckets travels in that many pieces. A string stands for the next
    of the other collectives, which keep their order, and names its group.

    ```mlir
    lap.messages = #lap.messages<["model", ["a", "b"], "model", ["c"], ["c"]]>
    ```
  }];
  let parameters = (ins "::mlir::ArrayAttr":$list);
  let assemblyFormat = "`<` $list `>`";
  let genVerifyDecl = 1;
}

def Lap_BucketsAttr : Lap_Attr<"Buckets", "buckets"> {
  let summary = "What format version 2 has in the place of `#lap.messages`";
  let parameters = (ins "::mlir::ArrayAttr":$buckets);
  let assemblyFormat = "`<` $buckets `>`";
}

def Lap_RequirementAttr : Lap_Attr<"Requirement", "requirement"> {
  let summary = "Refuses symbol values for which a size is negative";
  let description = [{
    ```mlir
    lap.requires = [#lap.requirement<<1024 - s1>, "the length is at most 1024">]
    ```
  }];
  let parameters = (ins Lap_SizeAttr:$value, "::mlir::StringAttr":$message);
  let assemblyFormat = "`<` $value `,` $message `>`";
}

def Lap_BufferAttr : Lap_Attr<"Buffer", "buffer"> {
  let summary = "Memory for a number of elements";
  let description = [{
    `-lap-assign-layouts` lists them in `lap.buffers`, the arguments' first.
  }];
  let parameters = (ins Lap_SizeAttr:$count, "::mlir::Type":$element);
  let assemblyFormat = "`<` $count `x` $element `>`";
}

def Lap_LayoutAttr : Lap_Attr<"Layout", "layout"> {
  let summary = "Where a tensor lies";
  let description = [{
    A position in `lap.buffers`, then an offset and strides in elements.
    `-lap-assign-layouts` gives an op one for each result, in `lap.layouts`.
  }];
  let parameters = (ins "unsigned":$buffer, Lap_SizeAttr:$offset,
                        Lap_SizesAttr:$strides);
  let assemblyFormat = "`<` $buffer `at` $offset `strides` $strides `>`";
}

#endif // SHIPLAP_LAP_ATTRIBUTES
