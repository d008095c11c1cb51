//! For build scripts: builds a package of this workspace as a shared object, with a profile of its own.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// The variable that is named like the profile, in capitals, gives the code its path.
pub fn shared_object(package: &str, library: &str, profile: &str, link_args: &[&str], sources: &[&str]) {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (target, own) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    // The result is the same whichever profile asks for it, so they share one folder beside their own.
    let out = own.ancestors().nth(4).expect("OUT_DIR is PROFILE/build/PACKAGE/out").join("embedded");
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--crate-type=cdylib", &format!("--manifest-path={package}/Cargo.toml")])
        .args(["--profile", profile, "--target", &target, "--target-dir"])
        .arg(&out)
        .arg("--")
        .args(link_args.iter().map(|arg| format!("-Clink-arg={arg}")))
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the {profile} does not build");
    let built = out.join(target).join(profile).join(format!("lib{library}.so"));
    println!("cargo::rustc-env={}={}", profile.to_uppercase(), built.display());
    sources.iter().for_each(|source| println!("cargo::rerun-if-changed={source}"));
}
