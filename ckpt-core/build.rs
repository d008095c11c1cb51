//! Links the agent as a shared object, for the library to embed.

#[path = "../injector/nested.rs"]
mod nested;

/// The agent imports nothing, starts before every other library, and names its layout table as its entry point.
const LINK_ARGS: [&str; 5] =
    ["-nostartfiles", "-Wl,-z,initfirst", "-Wl,-z,norelro", "-Wl,--entry=ckpt_layout", "-Wl,--as-needed"];

fn main() {
    nested::shared_object("../injector", "ckpt_injector", "agent", &LINK_ARGS, &["../injector/src", "../abi"]);
}
