//! Places in a fleet file, and the errors that point at them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use serde::Serialize;

use super::Vars;
use crate::base::text::printable;

pub struct SourceText<'a> {
    pub name: &'a str,
    pub text: &'a str,
    pub vars: &'a Vars,
    /// Where the keys begin that the reader has asked for. Only debug builds keep this.
    pub looked_up: RefCell<BTreeSet<usize>>,
}

/// A problem at a range of bytes.
pub struct Located {
    pub span: Range<usize>,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FileError {
    pub file: String,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub message: String,
    /// The line at fault, with a marker under it.
    #[serde(skip)]
    pub excerpt: Option<String>,
}

impl FileError {
    pub fn whole(file: &str, message: String) -> Self {
        Self { file: file.to_owned(), line: None, column: None, message, excerpt: None }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        for number in [self.line, self.column].into_iter().flatten() {
            write!(f, ":{number}")?;
        }
        write!(f, ": {}", self.message)
    }
}

impl std::error::Error for FileError {}

impl SourceText<'_> {
    pub fn syntax_error(&self, error: &toml::de::Error) -> FileError {
        let span = error.span().unwrap_or(0..0);
        let mut message = format!("not valid TOML: {}", error.message());
        let (before, after) = self.line_around(span.start);
        let line = format!("{before}{after}");
        if self.text.lines().any(|it| it.trim_end() == "services:") {
            message.push_str(" (this looks like a Compose file, which `tidewall import` converts)");
        } else if line.contains(['“', '”', '‘', '’']) {
            message.push_str(" (this line has typographic quotes; use straight ones)");
        } else if line.contains('\u{a0}') {
            message.push_str(" (this line has a no-break space; use a plain one)");
        }
        self.error(Located { span, message })
    }

    pub fn error(&self, Located { span, message }: Located) -> FileError {
        const MAX_EXCERPT: usize = 200;
        let start = self.text.floor_char_boundary(span.start);
        let line = 1 + self.text[..start].matches('\n').count();
        let (before, after) = self.line_around(start);
        let shown = |text: &str| printable(&text.replace('\t', " "));
        let excerpt = (before.len() + after.len() <= MAX_EXCERPT).then(|| {
            let marked = &after[..after.floor_char_boundary(span.len())];
            format!(
                "{line:>5} | {}{}\n      | {}{}",
                shown(before),
                shown(after),
                " ".repeat(shown(before).chars().count()),
                "^".repeat(marked.chars().count().max(1)),
            )
        });
        let column = Some(1 + before.chars().count());
        FileError { line: Some(line), column, excerpt, ..FileError::whole(self.name, message) }
    }

    fn line_around(&self, offset: usize) -> (&str, &str) {
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(offset));
        (before.rsplit('\n').next().unwrap_or(""), after.split('\n').next().unwrap_or(""))
    }
}
