//! Documents laid out for people.

pub mod certificates;
mod jobs;
mod nodes;
mod plan;
#[cfg(test)]
mod recorded;
mod status;

use console::{measure_text_width, style};
pub use jobs::{jobs, runs};
pub use nodes::{groups, node_details, volumes};
pub use plan::{edit_lines, plan, reason_lines};
pub use status::{coordinators, or_dash, proxies, status};

/// Left-aligned columns under a dim header. A row may be shorter; its last cell sets no width.
pub fn table(header: &[&str], rows: Vec<Vec<String>>) -> String {
    let header = header.iter().map(|name| style(name).dim().to_string()).collect();
    let rows: Vec<Vec<String>> = [header].into_iter().chain(rows).collect();
    let width = |column: usize| {
        let cells = rows.iter().filter(|row| column + 1 < row.len());
        cells.map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(text, width): (&String, &usize)| {
            format!("{text}{}  ", " ".repeat(width.saturating_sub(measure_text_width(text))))
        };
        row.iter().zip(&widths).map(cell).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
