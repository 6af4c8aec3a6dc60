//! Makes each block of Rust in the manual a test, which `examples.rs` runs.
//!
//! A block that starts with `// Needs a GPU` runs only on one. What follows `// Consumer` runs on another thread.
//! A block of CUDA starts with a comment that names its file, which the Rust may include.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=.\ncargo::rerun-if-changed=../README.md");
    let (out, mut code, mut tests) =
        (env::var("OUT_DIR").map_err(io::Error::other)?, String::new(), Vec::new());
    let pages =
        fs::read_dir(".")?.map(|entry| entry.map(|entry| entry.path())).collect::<io::Result<Vec<_>>>()?;
    for page in pages.iter().map(AsRef::as_ref).chain([Path::new("../README.md")]) {
        if page.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let stem = page.file_stem().unwrap_or_default().to_string_lossy().to_lowercase().replace('-', "_");
        for (index, block) in fs::read_to_string(page)?.split("```").skip(1).step_by(2).enumerate() {
            if let Some(rust) = block.strip_prefix("rust\n") {
                let name = format!("{stem}_{}", index + 1);
                code += &format!("fn {name}(device: &Device) {{ example!(device, {}) }}\n", parts(rust));
                tests.push(if rust.starts_with("// Needs a GPU") { name + ": cuda" } else { name });
            } else if let Some((file, cuda)) =
                block.strip_prefix("cuda\n// ").and_then(|rest| rest.split_once('\n'))
            {
                fs::write(Path::new(&out).join(file), cuda)?;
            }
        }
    }
    fs::write(Path::new(&out).join("examples.rs"), format!("{code}device_tests![{}];", tests.join(", ")))
}

/// The arguments of `example!`: the names that a block takes for granted, its code, and its consumer's.
fn parts(rust: &str) -> String {
    // A test's function would not see those names.
    let rust =
        rust.split_once("#[test]").and_then(|(_, test)| test.find('{').map(|at| &test[at..])).unwrap_or(rust);
    let (main, consumer) = rust.split_at(rust.find("// Consumer").unwrap_or(rust.len()));
    format!(
        "Given {{ device, ctx, pool, out, batch, flights, input, words, x, y, file }}, {{ {main} }}, {{ {consumer} }}"
    )
}
