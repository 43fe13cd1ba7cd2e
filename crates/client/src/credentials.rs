//! The token and the user's name that go with each request.

use std::{fs, path::PathBuf};

use parking_lot::Mutex;
use shardwright_host::Secret;
use shardwright_proto::{Error, headers};
use tonic::metadata::{AsciiMetadataValue, MetadataMap};

pub(crate) struct Credentials {
    metadata: Mutex<MetadataMap>,
    token_file: Option<PathBuf>,
}

impl Credentials {
    pub fn new(
        token: Option<Secret>,
        token_file: Option<PathBuf>,
        user: Option<String>,
    ) -> Result<Self, Error> {
        let mut metadata = MetadataMap::new();
        if let Some(Ok(user)) = user.map(|user| user.escape_default().to_string().parse()) {
            metadata.insert(headers::USER, user);
        }
        let credentials = Self { metadata: metadata.into(), token_file };
        token.iter().try_for_each(|token| credentials.set_token(token.expose()))?;
        credentials.reload()?;
        Ok(credentials)
    }

    pub fn metadata(&self) -> MetadataMap {
        self.metadata.lock().clone()
    }

    pub fn can_change(&self) -> bool {
        self.token_file.is_some()
    }

    pub fn token(&self) -> Option<AsciiMetadataValue> {
        self.metadata.lock().get("authorization").cloned()
    }

    /// Reads the token's file, if there is one.
    pub fn reload(&self) -> Result<(), Error> {
        let Some(file) = &self.token_file else { return Ok(()) };
        let text = fs::read_to_string(file)
            .map_err(|error| Error::invalid(format!("cannot read {}: {error}", file.display())))?;
        match text.trim_start_matches('\u{feff}').trim().split(['\r', '\n']).next().unwrap_or_default().trim()
        {
            "" => Err(Error::invalid(format!(
                "{} is empty; it should hold the secret and nothing else",
                file.display()
            ))),
            token => self.set_token(token),
        }
    }

    fn set_token(&self, token: &str) -> Result<(), Error> {
        let bearer = format!("Bearer {token}")
            .parse()
            .map_err(|_| Error::invalid("a token must be printable ASCII"))?;
        self.metadata.lock().insert("authorization", bearer);
        Ok(())
    }
}
