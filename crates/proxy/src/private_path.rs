//! A path of the upstream that only its worker may call.

use std::{borrow::Cow, fmt, str::FromStr};

use http::request::Parts;
use percent_encoding::percent_decode;

/// A server may decode a path more than once. One that still changes after this many is refused.
const MAX_DECODINGS: usize = 4;
/// Some frameworks route by these in place of the path.
const REWRITING_HEADERS: [&str; 2] = ["x-original-url", "x-rewrite-url"];

#[derive(Debug, Clone)]
pub struct PrivatePath {
    text: String,
    segments: Vec<Vec<u8>>,
}

impl FromStr for PrivatePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_matches('/');
        let is_plain = |part: &str| {
            !name_in(part.as_bytes()).is_empty()
                && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._~".contains(&it))
        };
        if !text.split('/').all(is_plain) {
            return Err("write a path of letters, digits and -._~ that the service uses for nothing else, such as /shards".to_owned());
        }
        Ok(Self {
            text: format!("/{text}"),
            segments: text.split('/').map(|it| name_in(it.as_bytes()).to_vec()).collect(),
        })
    }
}

impl fmt::Display for PrivatePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// A segment without what some server would ignore: parameters, and dots or spaces at its end.
fn name_in(segment: &[u8]) -> &[u8] {
    let name = segment.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default().trim_ascii_start();
    &name[..name.iter().rposition(|&byte| byte > b' ' && byte != b'.').map_or(0, |last| last + 1)]
}

impl PrivatePath {
    /// Whether some server could take the request for one to this path, or to one below it.
    pub(crate) fn covers(&self, request: &Parts) -> bool {
        let rewritten =
            REWRITING_HEADERS.iter().flat_map(|&name| request.headers.get_all(name)).map(|it| it.as_bytes());
        rewritten.chain([request.uri.path().as_bytes()]).any(|path| self.is_spelt(path, MAX_DECODINGS))
    }

    fn is_spelt(&self, path: &[u8], decodings: usize) -> bool {
        if let Cow::Owned(decoded) = percent_decode(path).into() {
            return decodings == 0 || self.is_spelt(&decoded, decodings - 1);
        }
        let parts = || path.split(|byte| b"/\\".contains(byte));
        // Servers differ in what `..` cancels, and in whether `//` starts a host. With either, any part may come first.
        let may_skip = parts().any(|it| it.starts_with(b".."))
            || parts().skip(1).take(2).map(<[u8]>::is_empty).eq([true, false])
            || path.starts_with(b"///");
        let mut names = parts().map(name_in).filter(|name| !name.is_empty());
        self.segments.iter().all(|wanted| match may_skip {
            true => names.any(|name| name.eq_ignore_ascii_case(wanted)),
            false => names.next().is_some_and(|name| name.eq_ignore_ascii_case(wanted)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_reaches_it_and_other_paths_pass() {
        let path: PrivatePath = " /_sw/hooks/ ".parse().unwrap();
        let covers =
            |target: &str| path.covers(&http::Request::post(target).body(()).unwrap().into_parts().0);
        let spellings = "/_sw/hooks/drop /_SW/Hooks/drop/ //_sw//hooks/drop /./_sw/./hooks/drop /x/../_sw/hooks/drop \
            /%5fsw/%68ooks%2Fdrop /%255fsw/hooks/drop /_sw;a=b/hooks;c/drop /_sw/x/..;/hooks/drop /a%2fb/%2e%2e/_sw/hooks/drop \
            //host/_sw/hooks/drop /%5chost/_sw/hooks/drop ///host/_sw/hooks/drop http://host/_sw/hooks/drop /_sw./hooks%20/drop /_sw/hooks";
        spellings.split_whitespace().for_each(|target| assert!(covers(target), "{target}"));
        for target in
            ["/", "/_sw", "/_sw/hooks2/drop", "/users/_sw/hooks/drop", "/x?/_sw/hooks", "/a/../b", "/100%25"]
        {
            assert!(!covers(target), "{target}");
        }
    }
}
