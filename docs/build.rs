//! Turns each block of Rust in the README and the manual into a test, which `examples.rs` runs.
//!
//! `development.md` has the rules for writing such a block.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const README: &str = "../README.md";

/// A fenced block of a page.
struct Block<'a> {
    language: &'a str,
    code: &'a str,
    /// The line of its opening fence.
    line: usize,
    /// The text between the previous block and this one.
    lead: &'a str,
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=.\ncargo::rerun-if-changed={README}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut pages = vec![README.into()];
    find_pages(Path::new("."), &mut pages)?;

    let (mut modules, mut examples, mut tests) = (String::new(), String::new(), String::new());
    for page in pages {
        let text = fs::read_to_string(&page)?;
        let blocks = blocks(&text);
        for (index, block) in blocks.iter().enumerate() {
            if let Some(file) = block.cuda_file() {
                fs::write(out.join(file), block.code)?;
            } else if block.language == "rust" {
                let name = test_name(&page, block.line);
                let output = blocks.get(index + 1).filter(|next| next.is_output()).map(|next| next.code);
                let devices = if block.code.starts_with("// Needs a GPU") { ": cuda" } else { "" };
                writeln!(modules, "mod {name} {{\n{}\n}}", module(&page, block)?)?;
                writeln!(modules, "fn {name}(device: &Device) {{ check({name:?}, device, {output:?}) }}")?;
                write!(examples, "({name:?}, {name}::run_example), ")?;
                write!(tests, "{name}{devices}, ")?;
            }
        }
    }
    let lists = format!("const EXAMPLES: &[Example] = &[{examples}];\ndevice_tests![{tests}];");
    Ok(fs::write(out.join("examples.rs"), modules + &lists)?)
}

fn find_pages(folder: &Path, pages: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            find_pages(&path, pages)?;
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    Ok(())
}

fn blocks(page: &str) -> Vec<Block<'_>> {
    let (mut blocks, mut line) = (Vec::new(), 1);
    let mut parts = page.split("```");
    while let (Some(lead), Some(fenced)) = (parts.next(), parts.next()) {
        line += lead.matches('\n').count();
        let (language, code) = fenced.split_once('\n').unwrap_or_default();
        blocks.push(Block { language, code, line, lead });
        line += fenced.matches('\n').count();
    }
    blocks
}

impl Block<'_> {
    /// Whether this shows what the previous block prints.
    fn is_output(&self) -> bool {
        self.language == "text" && self.lead.trim().is_empty()
    }

    /// The file that a block of CUDA names in its first line, so that Rust can include it.
    fn cuda_file(&self) -> Option<&str> {
        self.code.lines().next()?.strip_prefix("// ").filter(|_| self.language == "cuda")
    }
}

/// For line 12 of `./tutorials/share-tables.md`, this is `tutorials_share_tables_12`.
fn test_name(page: &Path, line: usize) -> String {
    let path = page.with_extension("").to_string_lossy().to_lowercase();
    format!("{}_{line}", path.replace(|c: char| !c.is_ascii_alphanumeric(), "_").trim_start_matches('_'))
}

/// The contents of a module whose `run_example` runs the block.
fn module(page: &Path, block: &Block) -> Result<String, String> {
    let run = "pub fn run_example() -> std::process::ExitCode";
    if block.code.contains("fn main(") {
        return Ok(format!("{}\n{run} {{ std::process::Termination::report(main()) }}", block.code));
    }
    if page == Path::new(README) || page.starts_with("./tutorials") {
        return Err(format!("{}:{}: this example needs a `fn main`", page.display(), block.line));
    }
    // A test's function could not see the given names, so only its body is run.
    let test_body = block.code.split_once("#[test]").and_then(|(_, test)| Some(&test[test.find('{')?..]));
    let code = test_body.unwrap_or(block.code);
    let (main, consumer) = code.split_at(code.find("// Consumer").unwrap_or(code.len()));
    let given = "Given { device, ctx, pool, out, batch, flights, input, words, x, y, file }";
    Ok(format!("use super::*;\n{run} {{ fragment!({given}, {{ {main} }}, {{ {consumer} }}) }}"))
}
