//! Values that stand within a URL.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn encode(value: &str) -> String {
    utf8_percent_encode(value, RESERVED).to_string()
}

/// Whether `value`, as it is, changes how the URL around it is read.
pub fn breaks(before: &str, value: &str, after: &str) -> bool {
    let before = before.rsplit(char::is_whitespace).next().unwrap_or_default();
    let Some((_, before)) = before.rsplit_once("://") else { return false };
    let authority_left = after.split(['/', '?', '#', ' ']).next().unwrap_or_default();
    let ends = if before.contains('?') {
        "&#+"
    } else if before.contains('/') {
        "?#"
    } else if !authority_left.contains('@') {
        // It is the host, or all that follows the scheme.
        return false;
    } else if before.contains(':') {
        "/?#@[]"
    } else {
        "/?#@[]:"
    };
    let is_escape =
        |rest: &str| rest.get(..2).is_some_and(|it| it.bytes().all(|b| b.is_ascii_hexdigit()));
    value.contains(|c: char| ends.contains(c) || !c.is_ascii_graphic())
        || !value.split('%').skip(1).all(is_escape)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_breaks_a_url_depends_on_its_place() {
        for (around, value, expected) in [
            ("db://app:*@db/shop", "a/b", true),
            ("db://app:*@db/shop", "a@b", true),
            ("db://app:*@db/shop", "100%", true),
            ("db://app:*@db/shop", "é", true),
            ("db://app:*@db/shop", "a+b=:c%2F", false),
            ("db://*:x@db", "a:b", true),
            ("db://db/shop?password=*", "a+b", true),
            ("db://db/shop?password=*", "a/b", false),
            ("https://hooks.test/*", "a/b", false),
            ("https://hooks.test/*", "a#b", true),
            ("db://*", "app:x@db/shop", false),
            ("Bearer *", "a/b@c", false),
            ("--url db://db --key *", "a#b", false),
        ] {
            let (before, after) = around.split_once('*').unwrap();
            assert_eq!(breaks(before, value, after), expected, "{value} in {around}");
            assert!(!breaks(before, &encode(value), after), "{value} in {around}");
        }
    }
}
