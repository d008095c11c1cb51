//! Links the agent as a shared object, for the library to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// The agent imports nothing, starts before every other library, and names its layout table as its entry point.
const LINK_ARGS: [&str; 5] =
    ["-nostartfiles", "-Wl,-z,initfirst", "-Wl,-z,norelro", "-Wl,--entry=ckpt_layout", "-Wl,--as-needed"];

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (target, out) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--manifest-path=../injector/Cargo.toml", "--crate-type=cdylib", "--profile=agent"])
        .args(["--target", &target, "--target-dir"])
        .arg(&out)
        .arg("--")
        .args(LINK_ARGS.map(|arg| format!("-Clink-arg={arg}")))
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the agent does not build");
    println!("cargo::rustc-env=AGENT={}", out.join(target).join("agent/libckpt_injector.so").display());
    for source in ["../injector", "../abi"] {
        println!("cargo::rerun-if-changed={source}");
    }
}
