//! The names of maps and groups.

use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::limits::MAX_NAME_CHARS;

/// The name of a map or a group: 1 to 128 of letters, digits, `.`, `_`, `-` and `:`, and not dots alone.
///
/// Names are case-sensitive and sort by their bytes. A clone shares the text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(try_from = "String")]
#[schema(value_type = String, pattern = "^[A-Za-z0-9._:-]{1,128}$")]
pub struct Name(Arc<str>);

/// Why a text is not a [`Name`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text} is not a valid name: {problem}")]
pub struct InvalidName {
    text: String,
    problem: String,
}

impl Name {
    /// Checks `text` against the rule for names.
    pub fn new(text: &str) -> Result<Self, InvalidName> {
        let stray = text.chars().find(|&c| !c.is_ascii_alphanumeric() && !"._-:".contains(c));
        let problem = match stray {
            Some(c) => {
                format!("it contains {c:?}, and only letters, digits, '.', '_', '-' and ':' may be used")
            }
            None if text.is_empty() => "it is empty".to_owned(),
            None if text.len() > MAX_NAME_CHARS => format!("it is longer than {MAX_NAME_CHARS} characters"),
            None if text.bytes().all(|b| b == b'.') => "it is made of dots alone".to_owned(),
            None => return Ok(Self(text.into())),
        };
        Err(InvalidName { text: excerpt(text), problem })
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Quotes the start of a user's text for a message, with control characters escaped.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Some names for a message: "a, b, c and 4 more", or "none".
pub fn some_of<T: ToString>(names: impl Iterator<Item = T>) -> String {
    let mut names = names.fuse();
    let first = names.by_ref().take(8).map(|name| name.to_string()).collect::<Vec<_>>().join(", ");
    match names.count() {
        _ if first.is_empty() => "none".to_owned(),
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        Self::new(text)
    }
}

impl TryFrom<String> for Name {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        Self::new(&text)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rule_for_names() {
        for good in ["100", "worker-a", "db_1.eu:west", "..a", &"x".repeat(128)] {
            assert_eq!(Name::new(good).unwrap().as_str(), good);
        }
        let long = "x".repeat(129);
        let bad = [("", "empty"), ("..", "dots"), ("a b", "' '"), ("\x1b[0m", "\\u{1b}"), (&long, "128")];
        for (text, cause) in bad {
            let message = Name::new(text).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains('\x1b'), "{message}");
        }
    }
}
