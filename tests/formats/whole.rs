//! What it means to have read a sample whole.

use serde::Serialize;
use serde_json::Value;

/// Written again, `read` has every value of `original`. Its objects may have gained fields.
#[track_caller]
pub fn assert_whole(what: impl std::fmt::Display, original: &Value, read: &impl Serialize) {
    let losses = losses("", original, &serde_json::to_value(read).unwrap());
    assert!(losses.is_empty(), "{what} is not read whole: {losses:#?}");
}

fn losses(path: &str, old: &Value, new: &Value) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let of_field = |(key, old): (&String, &Value)| match new.get(key) {
                Some(new) => losses(&format!("{path}/{key}"), old, new),
                None => vec![format!("{path}/{key} is gone")],
            };
            old.iter().flat_map(of_field).collect()
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            let of_item = |index| losses(&format!("{path}/{index}"), &old[index], &new[index]);
            (0..old.len()).flat_map(of_item).collect()
        }
        _ if old == new => Vec::new(),
        _ => vec![format!("{path} was {old}, and is {new}")],
    }
}

#[test]
fn only_a_new_field_is_no_loss() {
    use serde_json::json;
    let old = json!({ "a": [{ "b": 1, "c": null }] });
    let count = |new| losses("", &old, &json!({ "a": new })).len();
    assert_eq!(count(json!([{ "b": 1, "c": null, "d": 2 }])), 0);
    assert_eq!(count(json!([{ "b": 2, "c": null }])), 1);
    assert_eq!(count(json!([{ "b": 1 }])), 1);
    assert_eq!(count(json!([])), 1);
}
