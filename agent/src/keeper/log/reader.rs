//! Reads the two files of a log, while a keeper may be writing and rotating them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use shared::base::units::Timestamp;
use shared::wire::logs::{LogLine, LogPosition, ReplicaLog};

use super::{CURRENT_FILE, PREVIOUS_FILE};

/// Of one answer. It holds the longest line many times.
const PAGE_BYTES: u64 = 256 << 10;
const STAMP_BYTES: u64 = 40;

/// One file, as long as it was when it was opened.
struct LogFile {
    file: File,
    began: Timestamp,
    size: u64,
}

fn parse(line: &str) -> Option<LogLine> {
    let (at, text) = line.split_once(' ')?;
    Some(LogLine { at: at.parse().ok()?, text: text.to_owned() })
}

impl LogFile {
    fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let part = Self { size: file.metadata().ok()?.len(), file, began: Timestamp::default() };
        // A power cut can leave zeros at the start of a file.
        let first = parse(&String::from_utf8_lossy(&part.read(0, STAMP_BYTES)));
        let began = first.map_or(part.began, |line| line.at);
        (part.size > 0).then_some(Self { began, ..part })
    }

    fn read(&self, start: u64, most: u64) -> Vec<u8> {
        let mut bytes = vec![0; self.size.saturating_sub(start).min(most) as usize];
        self.file.read_exact_at(&mut bytes, start).map_or(Vec::new(), |()| bytes)
    }

    /// Without a last line that is still being written.
    fn whole_lines(&self, start: u64, most: u64) -> (Vec<u8>, LogPosition) {
        let mut bytes = self.read(start, most);
        match bytes.iter().rposition(|byte| *byte == b'\n') {
            Some(last) => bytes.truncate(last + 1),
            // No line is that long, so it is damage, and is passed over.
            None if bytes.len() as u64 >= PAGE_BYTES => {}
            None => bytes.clear(),
        }
        let end = LogPosition { file: self.began, offset: start + bytes.len() as u64 };
        (bytes, end)
    }

    fn last(&self, count: usize) -> (Vec<LogLine>, LogPosition) {
        let mut window: u64 = 32 << 10;
        loop {
            let start = self.size.saturating_sub(window);
            let (bytes, end) = self.whole_lines(start, window);
            if start == 0 || bytes.iter().filter(|byte| **byte == b'\n').count() > count {
                let text = String::from_utf8_lossy(&bytes);
                let mut lines: Vec<_> = text.lines().rev().take(count).filter_map(parse).collect();
                lines.reverse();
                return (lines, end);
            }
            window *= 4;
        }
    }
}

/// Oldest first.
pub struct Reader(Vec<LogFile>);

impl Reader {
    pub fn open(dir: &Path) -> Self {
        // After a rotation between the two, they are the same file, and the later look saw more.
        let (current, previous) =
            (LogFile::open(&dir.join(CURRENT_FILE)), LogFile::open(&dir.join(PREVIOUS_FILE)));
        let mut parts: Vec<_> = previous.into_iter().chain(current).collect();
        parts.dedup_by_key(|part| part.began);
        Self(parts)
    }

    pub fn last(&self, count: usize) -> ReplicaLog {
        let Some((newest, older)) = self.0.split_last() else { return ReplicaLog::default() };
        let (mut lines, position) = newest.last(count);
        if let Some(older) = older.first().filter(|_| lines.len() < count) {
            lines.splice(..0, older.last(count - lines.len()).0);
        }
        ReplicaLog {
            lines,
            position,
            kept_since: older.first().map(|it| it.began),
            ..ReplicaLog::default()
        }
    }

    pub fn after(&self, position: LogPosition) -> ReplicaLog {
        let found = self.0.iter().position(|part| part.began == position.file);
        let has_gap = found.is_none() && position != LogPosition::default() && !self.0.is_empty();
        let (first, mut start) = found.map_or((0, 0), |index| (index, position.offset));
        for (index, part) in self.0.iter().enumerate().skip(first) {
            let (bytes, position) = part.whole_lines(start.min(part.size), PAGE_BYTES);
            let is_newest = index + 1 == self.0.len();
            if is_newest || !bytes.is_empty() {
                let lines = String::from_utf8_lossy(&bytes).lines().filter_map(parse).collect();
                let has_more = !is_newest || part.size.saturating_sub(start) > PAGE_BYTES;
                return ReplicaLog { lines, position, has_more, has_gap, ..ReplicaLog::default() };
            }
            start = 0;
        }
        ReplicaLog { position, ..ReplicaLog::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::keeper::log::LogWriter;

    #[test]
    fn a_follower_gets_each_line_once_through_rotations_or_is_told_of_the_gap() {
        let dir = tempfile::tempdir().unwrap();
        let (mut writer, mut numbers) = (LogWriter::new(dir.path()), 0..);
        let mut write = |count| {
            for number in numbers.by_ref().take(count) {
                writer.write(format!("{number:010000}\n").as_bytes());
            }
        };
        let mut position = Reader::open(dir.path()).last(5).position;
        let mut read = || {
            let (mut numbers, mut has_gap) = (Vec::<u32>::new(), false);
            loop {
                let log = Reader::open(dir.path()).after(position);
                numbers.extend(log.lines.iter().map(|line| line.text.parse::<u32>().unwrap()));
                (position, has_gap) = (log.position, has_gap || log.has_gap);
                if !log.has_more {
                    return (numbers, has_gap);
                }
            }
        };
        // A file holds 418 of these lines.
        for first in [0, 300, 600] {
            write(300);
            assert_eq!(read(), ((first..first + 300).collect(), false));
        }
        write(800);
        assert_eq!(read(), ((1254..1700).collect(), true));

        let current = File::options().append(true).open(dir.path().join(CURRENT_FILE));
        let mut current = current.unwrap();
        current.write_all(b"2030-01-01T00:00:00.000Z 17").unwrap();
        assert_eq!(read(), (vec![], false));
        current.write_all(b"00\n").unwrap();
        assert_eq!(read(), (vec![1700], false));
        assert_eq!(Reader::open(dir.path()).last(40).lines.len(), 40);
    }
}
