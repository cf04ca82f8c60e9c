//! A program's output: time-stamped lines in two files of bounded size.

mod reader;

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use reader::Reader;
use shared::base::units::Timestamp;

pub(crate) const CURRENT_FILE: &str = "output.log";
pub(crate) const PREVIOUS_FILE: &str = "output.log.1";
const MAX_FILE_BYTES: u64 = 4 << 20;
/// Longer lines are split.
const MAX_LINE_BYTES: usize = 16 << 10;
const LAST_OUTPUT_LINES: usize = 20;
const LAST_OUTPUT_CHARS: usize = 400;

pub struct LogWriter {
    dir: PathBuf,
    file: Option<File>,
    size: u64,
    partial: Vec<u8>,
    /// Is also given each line.
    echo: Option<fn(&[u8])>,
    hidden: Vec<String>,
}

impl LogWriter {
    pub fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            file: None,
            size: 0,
            partial: Vec::new(),
            echo: None,
            hidden: Vec::new(),
        }
    }

    pub(super) fn echoing(self, echo: Option<fn(&[u8])>) -> Self {
        Self { echo, ..self }
    }

    pub(super) fn hiding(self, hidden: Vec<String>) -> Self {
        Self { hidden, ..self }
    }

    fn hide_secrets(&mut self) {
        for secret in &self.hidden {
            let line = String::from_utf8_lossy(&self.partial);
            if line.contains(secret) {
                self.partial = line.replace(secret, "[secret]").into();
            }
        }
    }

    /// How much of the line's end could be the start of a secret, and so must not be split from the rest.
    fn unfinished_secret_length(&self) -> usize {
        let begun = |secret: &String| {
            let mut lengths = (1..secret.len().min(MAX_LINE_BYTES / 2)).rev();
            lengths.find(|length| self.partial.ends_with(&secret.as_bytes()[..*length]))
        };
        self.hidden.iter().filter_map(begun).max().unwrap_or(0)
    }

    pub fn has_partial_line(&self) -> bool {
        !self.partial.is_empty()
    }

    pub fn end_line(&mut self) {
        if self.has_partial_line() {
            self.write(b"\n");
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        let stamp = format!("{} ", Timestamp::from(SystemTime::now()));
        let mut lines = Vec::new();
        for &byte in bytes {
            // A split never falls inside a UTF-8 character, unless the bytes are not text at all.
            let limit = MAX_LINE_BYTES + if byte & 0xC0 == 0x80 { 3 } else { 0 };
            if byte == b'\n' || self.partial.len() >= limit {
                self.hide_secrets();
                let carried = if byte == b'\n' { 0 } else { self.unfinished_secret_length() };
                let next = self.partial.split_off(self.partial.len() - carried);
                if let Some(echo) = self.echo {
                    echo(&self.partial);
                }
                lines.extend_from_slice(stamp.as_bytes());
                lines.append(&mut self.partial);
                lines.push(b'\n');
                self.partial.extend(next);
            }
            if byte != b'\n' {
                self.partial.push(byte);
            }
        }
        // On a full disk the output is lost; the program must not block or die of it.
        if !lines.is_empty() && self.append(&lines).is_err() {
            self.file = None;
        }
    }

    fn append(&mut self, lines: &[u8]) -> std::io::Result<()> {
        let current = self.dir.join(CURRENT_FILE);
        if self.file.is_none() {
            self.size = fs::metadata(&current).map_or(0, |file| file.len());
        }
        if self.size > 0 && self.size + lines.len() as u64 > MAX_FILE_BYTES {
            fs::rename(&current, self.dir.join(PREVIOUS_FILE))?;
            (self.file, self.size) = (None, 0);
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(OpenOptions::new().append(true).create(true).open(current)?),
        };
        self.size += lines.len() as u64;
        file.write_all(lines)
    }
}

/// What a report shows of the output since `since`.
pub fn last_output(dir: &Path, since: Timestamp) -> Vec<String> {
    let lines = Reader::open(dir).last(LAST_OUTPUT_LINES).lines.into_iter();
    let lines = lines.filter(|line| line.at >= since);
    lines.map(|line| line.text.chars().take(LAST_OUTPUT_CHARS).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_wherever_a_long_line_is_split() {
        const SECRET: &str = "SESAME-SEED";
        for before in MAX_LINE_BYTES - SECRET.len() - 1..=MAX_LINE_BYTES {
            let dir = tempfile::tempdir().unwrap();
            let mut log = LogWriter::new(dir.path()).hiding(vec![SECRET.into()]);
            log.write(format!("{}{SECRET}y\n", "x".repeat(before)).as_bytes());
            let lines = Reader::open(dir.path()).last(9).lines;
            let text: String = lines.into_iter().map(|line| line.text).collect();
            assert_eq!(text.strip_prefix(&"x".repeat(before)), Some("[secret]y"), "{before}");
        }
    }
}
