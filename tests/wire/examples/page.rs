//! Finds the examples in a Markdown page.

use super::redis_cli::split_prompt;

/// One block that is fenced as `console`.
#[derive(Default)]
pub struct Block<'a> {
    /// The number of the opening fence's line.
    pub line_number: usize,
    pub lines: Vec<&'a str>,
    pub terminal: Option<&'a str>,
    /// The flags of each server to start first.
    pub servers: Vec<&'a str>,
    /// Each value that varies, with its kind.
    pub varies: Vec<(&'a str, &'a str)>,
    not_run: bool,
}

/// The blocks to run. An example that would be passed over is an error, which starts with its line number.
pub fn blocks(markdown: &str) -> Result<Vec<Block<'_>>, String> {
    let (mut blocks, mut next) = (Vec::new(), Block::default());
    let mut after_comment = false;
    let mut lines = markdown.lines().zip(1..);
    while let Some((indented, line_number)) = lines.next() {
        let line = indented.trim_start();
        let fail = |why| format!("{line_number}: {why}");
        if let Some(comment) = line.strip_prefix("<!--").and_then(|rest| rest.strip_suffix("-->")) {
            next.apply(comment.trim()).ok_or_else(|| fail("cannot read this comment"))?;
            after_comment = true;
        } else if line == "```console" {
            let indent = indented.len() - line.len();
            let body = lines.by_ref().map(|(line, _)| line.get(indent..).unwrap_or_default());
            let lines = body.take_while(|line| *line != "```").collect();
            blocks.push(Block { line_number, lines, ..std::mem::take(&mut next) });
            after_comment = false;
        } else if after_comment && !line.is_empty() {
            return Err(fail("a `console` block must follow the comment"));
        } else if line.starts_with("$ ") || line == "```wire" || split_prompt(line).is_some() {
            return Err(fail("an example must be in a `console` block"));
        }
    }
    blocks.retain(|block| !block.not_run);
    Ok(blocks)
}

impl<'a> Block<'a> {
    fn apply(&mut self, comment: &'a str) -> Option<()> {
        match comment.split_once(": ")? {
            ("terminal", name) => self.terminal = Some(name),
            ("server", flags) => self.servers.push(flags),
            ("not run", _reason) => self.not_run = true,
            ("varies", values) => {
                for value in values.split("; ") {
                    self.varies.push(value.split_once(" = ")?);
                }
            }
            _ => return None,
        }
        Some(())
    }
}
