//! Links the binary at a fixed address. There is a keeper for each replica, and each would otherwise
//! hold its own relocated copy of the binary's tables, which is most of its memory.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
