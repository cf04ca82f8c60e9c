//! What each host is doing: a line for each on a terminal, and a line for each step elsewhere.

use std::cell::RefCell;
use std::fmt::Display;
use std::time::Duration;

use console::style;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::output::complain;

pub struct Line {
    bar: ProgressBar,
    step: RefCell<String>,
}

/// They are drawn on standard error.
pub fn lines(hosts: &[String]) -> Vec<Line> {
    let (all, width) = (MultiProgress::new(), hosts.iter().map(String::len).max().unwrap_or(0));
    let look = ProgressStyle::with_template("{prefix} {spinner:.cyan} {wide_msg}");
    let look = look.expect("the template is valid");
    let line = |host| {
        let bar = all.add(ProgressBar::new_spinner().with_style(look.clone()));
        bar.set_prefix(format!("{host:width$}"));
        bar.enable_steady_tick(Duration::from_millis(100));
        Line { bar, step: RefCell::default() }
    };
    hosts.iter().map(line).collect()
}

impl Line {
    pub fn step(&self, text: impl Display) {
        let text = text.to_string();
        if self.step.replace(text.clone()) != text && self.bar.is_hidden() {
            complain(format_args!("{}  {text}", self.bar.prefix()));
        }
        self.detail(text);
    }

    /// Only for a terminal.
    pub fn detail(&self, text: impl Display) {
        self.bar.set_message(text.to_string());
    }

    pub fn fail(&self) {
        self.step(style("failed").red().for_stderr());
        self.bar.finish();
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
