//! The end of a command's standard error, as one short line of plain text for `status`.

use std::collections::VecDeque;

use anstream::adapter::strip_str;
use itertools::Itertools;

const KEPT_LINES: usize = 40;
const LINE_CHARS: usize = 160;
/// The controller keeps 500 characters of an error, and the exit status comes first.
const SUMMARY_CHARS: usize = 430;
const SEPARATOR: &str = " | ";

/// Each line, with whether it was indented.
#[derive(Default)]
pub struct LastLines(VecDeque<(String, bool)>);

impl LastLines {
    pub fn push(&mut self, line: &[u8]) {
        let plain = strip_str(&String::from_utf8_lossy(line)).to_string();
        // A progress bar draws each state over the last.
        let Some(shown) = plain.split('\r').rfind(|part| part.contains(char::is_alphanumeric)) else {
            return;
        };
        let text = shown.trim().chars().take(LINE_CHARS).map(|it| if it.is_control() { ' ' } else { it });
        self.0.push_back((text.collect(), shown.starts_with(char::is_whitespace)));
        self.0.drain(..self.0.len().saturating_sub(KEPT_LINES));
    }

    /// As many of the last lines as fit. A stack trace indents its frames and not its message, so those go first.
    pub fn summary(&self) -> String {
        let mut by_worth: Vec<_> = self.0.iter().enumerate().rev().collect();
        by_worth.sort_by_key(|(_, (_, is_indented))| *is_indented);
        let mut chars = 0;
        by_worth.retain(|(_, (text, _))| {
            chars += text.chars().count() + SEPARATOR.len();
            chars <= SUMMARY_CHARS
        });
        by_worth.sort_by_key(|(place, _)| *place);
        by_worth.iter().map(|(_, (text, _))| text.as_str()).join(SEPARATOR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_of_a_stack_trace_is_kept_as_plain_text() {
        let mut lines = LastLines::default();
        let frames = "    at Module._compile (node:internal/modules/cjs/loader:1521:14)\n".repeat(12);
        let output = format!("10%\r99%\n\x1b[31mError: no database\x1b[0m\x07\n{frames}\nNode.js v20\n");
        output.split_inclusive('\n').for_each(|line| lines.push(line.as_bytes()));
        let summary = lines.summary();
        assert!(summary.starts_with("99% | Error: no database | at Module"), "{summary:?}");
        assert!(summary.ends_with(":14) | Node.js v20") && summary.len() <= SUMMARY_CHARS, "{summary:?}");
    }
}
