include "mlir/IR/OpBase.td"

def Lap_Splittable : OpInterface<"Splittable"> {
  let cppNamespace = "::shiplap::lap";
  let description = [{
    An op that can be computed a part at a time. Along a given cut it *keeps*
    the dimension, so that each part gives that part of the result; or *sums*
    it, so that each gives a term; or *mixes* it, and needs the whole.
  }];
  let methods = [
    InterfaceMethod<[{
        What all its tensors are in a part, if one of them has this cut. Nothing
        if the op mixes it. Tensors are numbered through `getReads` and then the
        results.
      }], "std::optional<::shiplap::lap::Split>", "split",
      (ins "unsigned":$tensor, "const ::shiplap::lap::Cut &":$cut)>,
    InterfaceMethod<[{
        Builds one part. `reads` has each tensor that the op reads, in the form
        that `split` asks for.
      }], "::mlir::Operation *", "buildPart",
      (ins "::mlir::OpBuilder &":$builder,
           "const ::shiplap::lap::Split &":$split,
           "::mlir::ValueRange":$reads)>];
}
