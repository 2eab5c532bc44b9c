include "dialects/lap/Attributes.td"
include "dialects/lap/TensorOps.td"
include "dialects/lap/AttentionOps.td"
include "dialects/lap/CollectiveOps.td"
