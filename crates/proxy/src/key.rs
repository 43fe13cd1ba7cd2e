//! Where a request has its key.

use std::{borrow::Cow, fmt, str::FromStr};

use http::{HeaderName, header, request::Parts};
use percent_encoding::percent_decode_str;

#[derive(Debug, Clone)]
pub enum Key {
    /// The second name has underscores for the hyphens, because many servers cannot tell the two apart.
    Header([HeaderName; 2]),
    Query(String),
    Cookie(String),
    /// Counted from 1.
    Path(usize),
    Host,
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let header = |name: &str| name.parse().map_err(|_| format!("{name:?} is not the name of a header"));
        match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
            ("host", "") => Ok(Self::Host),
            ("header", name) => Ok(Self::Header([header(name)?, header(&name.replace('-', "_"))?])),
            ("query", name) if !name.is_empty() => Ok(Self::Query(name.to_owned())),
            ("cookie", name) if !name.is_empty() => Ok(Self::Cookie(name.to_owned())),
            ("path", place) => match place.parse() {
                Ok(place @ 1..) => Ok(Self::Path(place)),
                _ => Err("a path's segments are counted from 1, as in path:2".to_owned()),
            },
            _ => Err("write header:NAME, query:NAME, cookie:NAME, path:N or host".to_owned()),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header([name, _]) => write!(f, "the header {name}"),
            Self::Query(name) => write!(f, "the query parameter {name}"),
            Self::Cookie(name) => write!(f, "the cookie {name}"),
            Self::Path(place) => write!(f, "segment {place} of the path"),
            Self::Host => f.write_str("the first label of the host"),
        }
    }
}

impl Key {
    /// The error says why the request has no one key.
    pub(crate) fn of(&self, request: &Parts) -> Result<Vec<u8>, String> {
        let values = |name| request.headers.get_all(name).into_iter().map(|value| value.as_bytes());
        match self {
            Self::Header([name, alike]) => self.only(values(name).chain(values(alike)).map(Cow::from)),
            Self::Query(name) => {
                let pairs = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
                self.only(
                    pairs
                        .filter(|(it, _)| it == name)
                        .map(|(_, value)| value.into_owned().into_bytes().into()),
                )
            }
            Self::Cookie(name) => {
                let pairs = request
                    .headers
                    .get_all(header::COOKIE)
                    .into_iter()
                    .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
                let found = pairs.filter_map(|it| {
                    it.trim_ascii().strip_prefix(name.as_bytes())?.trim_ascii().strip_prefix(b"=")
                });
                self.only(found.map(<[u8]>::trim_ascii).map(|it| {
                    it.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(it).into()
                }))
            }
            Self::Path(place) => {
                let mut segments = request.uri.path().split('/').map(|it| Cow::from(percent_decode_str(it)));
                // A server that resolves these would find another key.
                if request.uri.path().contains('\\')
                    || segments.clone().any(|it| matches!(&*it, b"." | b".."))
                {
                    return Err(format!(
                        "the key is {self}, so the path may have no backslash, \".\" or \"..\""
                    ));
                }
                self.only(segments.nth(*place).into_iter())
            }
            Self::Host => {
                let hosts = request.headers.get_all(header::HOST).into_iter();
                self.only(
                    hosts
                        .filter_map(|it| it.as_bytes().split(|byte| b".:".contains(byte)).next())
                        .map(|it| it.to_ascii_lowercase().into()),
                )
            }
        }
    }

    fn only<'a>(&self, mut values: impl Iterator<Item = Cow<'a, [u8]>>) -> Result<Vec<u8>, String> {
        match values.next() {
            Some(first) if values.any(|other| other != first) => {
                Err(format!("the request has two keys that differ, in {self}"))
            }
            Some(first) if !first.is_empty() => Ok(first.into_owned()),
            _ => Err(format!("the request has no key: it needs {self}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_one_key_or_is_told_why_not() {
        for (key, target, headers, expected) in [
            (" Header: X-User ", "/", &[("x-user", "a"), ("x-user", "a")][..], Ok("a")),
            ("header:x-user", "/", &[("x-user", "a"), ("x_user", "b")], Err("two keys")),
            ("header:x-user", "/", &[("x-user", "")], Err("no key")),
            ("query:u", "/?uu=1&%75=a+b%21", &[], Ok("a b!")),
            ("query:u", "/?u=a&u=", &[], Err("two keys")),
            ("cookie:u", "/", &[("cookie", "uu=1; u=\"a=\""), ("cookie", "u=a=")], Ok("a=")),
            ("path:2", "/users/a%2Fb+/x?y", &[], Ok("a/b+")),
            ("path:2", "/users/a/%2e%2E/b", &[], Err("may have no")),
            ("path:2", "/users", &[], Err("no key")),
            ("host", "/", &[("host", "Acme.example.com:80")], Ok("acme")),
            ("host", "/", &[("host", "acme:80")], Ok("acme")),
        ] {
            let request =
                headers.iter().fold(http::Request::get(target), |it, (name, value)| it.header(*name, *value));
            match (key.parse::<Key>().unwrap().of(&request.body(()).unwrap().into_parts().0), expected) {
                (Ok(found), Ok(expected)) => assert_eq!(found, expected.as_bytes()),
                (Err(reason), Err(expected)) => assert!(reason.contains(expected), "{reason}"),
                other => panic!("{key} in {target}: {other:?}"),
            }
        }
    }
}
