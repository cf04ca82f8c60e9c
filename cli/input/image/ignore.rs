//! The patterns of a `.dockerignore`.

use std::path::Path;

use anyhow::Context;
use glob::{MatchOptions, Pattern};

const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

struct Rule {
    pattern: Pattern,
    is_exception: bool,
}

pub struct Ignore(Vec<Rule>);

impl Ignore {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let lines = text.lines().zip(1..).filter(|(line, _)| !line.starts_with('#'));
        let rule = |(line, number): (&str, usize)| {
            let (line, exception) = (line.trim(), line.trim().strip_prefix('!'));
            let pattern = Pattern::new(&as_glob(exception.unwrap_or(line).trim()))
                .with_context(|| format!("line {number} is not a pattern"))?;
            Ok(Rule { pattern, is_exception: exception.is_some() })
        };
        lines.map(rule).collect::<anyhow::Result<_>>().map(Self)
    }

    /// The last line that matches it, or a folder above it, decides.
    pub fn covers(&self, path: &Path) -> bool {
        let paths = path.ancestors().filter(|it| !it.as_os_str().is_empty());
        let paths: Vec<_> = paths.map(Path::to_string_lossy).collect();
        let matches = |rule: &&Rule| paths.iter().any(|it| rule.pattern.matches_with(it, OPTIONS));
        self.0.iter().rev().find(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception names something beneath a folder. As for Docker, no wildcard leads into one.
    pub fn reaches_into(&self, folder: &Path) -> bool {
        let start = format!("{}/", folder.display());
        self.0.iter().any(|rule| rule.is_exception && rule.pattern.as_str().starts_with(&start))
    }
}

/// A line that matches just this path.
pub fn line_for(path: &Path) -> String {
    let escape = |c: char| "\\*?[]".contains(c).then_some('\\').into_iter().chain([c]);
    format!("/{}\n", path.to_string_lossy().chars().flat_map(escape).collect::<String>())
}

/// Docker's patterns are Go's, which escape and negate in other ways, and take `**` anywhere.
fn as_glob(pattern: &str) -> String {
    let mut parts = Vec::new();
    for part in pattern.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            "**" => parts.push(part.into()),
            _ if part.starts_with("**") => parts.push(format!("**/{}", part_as_glob(part))),
            _ => parts.push(part_as_glob(part)),
        }
    }
    parts.join("/")
}

fn part_as_glob(part: &str) -> String {
    let (mut glob, mut chars) = (String::new(), part.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => glob.push_str(&Pattern::escape(&chars.next().unwrap_or(c).to_string())),
            '^' if glob.ends_with('[') => glob.push('!'),
            '*' if glob.ends_with('*') => {}
            _ => glob.push(c),
        }
    }
    glob
}

#[cfg(test)]
mod tests {
    use super::{Ignore, line_for};

    #[test]
    fn patterns_mean_what_they_mean_to_docker() {
        for (patterns, covered, kept) in [
            ("# a\n\n/logs/ \r\n", "logs/a/b", "app/logs"),
            ("*.md\n!README.md", "NOTES.md", "README.md"),
            ("*.md", ".hidden.md", "docs/a.md"),
            ("**/cache", "cache/a", "cached"),
            ("**.pyc", "a/b/c.pyc", "a/b/c.py"),
            ("tmp/**", "tmp/a/b", "tmpl"),
            ("*\n!src/app", "src/other", "src/app/main.c"),
            ("./a/../b?", "b1", "a/b1"),
            ("[^a]x", "bx", "ax"),
            (&line_for("!a[1]*".as_ref()), "!a[1]*", "!a1"),
        ] {
            let ignore = Ignore::parse(patterns).unwrap();
            assert!(ignore.covers(covered.as_ref()), "{patterns} {covered}");
            assert!(!ignore.covers(kept.as_ref()), "{patterns} {kept}");
        }
        assert!(Ignore::parse("ok\n[a").is_err_and(|it| it.to_string().contains("line 2")));
    }
}
