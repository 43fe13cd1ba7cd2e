//! The object storage that an archive is in.

use std::{
    collections::BTreeMap, fs::DirBuilder, os::unix::fs::DirBuilderExt, path::PathBuf, sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder, azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder, local::LocalFileSystem, path::Path,
};
use prost::Message;
use rustix::fs::statvfs;
use shardwright_host::offload_if_large;
use shardwright_replica::Level;
use url::Url;

use crate::{
    error::{Error, Result},
    names::Name,
    objects::{seal, unseal},
};

/// A directory may share its disk with a node, so this much stays free: more than a node's own reserve. On a small
/// disk it is a third.
const FREE_BYTES: u64 = 1 << 30;

/// A whole archive. Clones share their connections.
#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    pub(crate) root: Path,
    /// For `file://`.
    directory: Option<PathBuf>,
    reserve_bytes: u64,
}

/// One cluster's part of it.
#[derive(Clone)]
pub(crate) struct Folder {
    bucket: Bucket,
    pub name: String,
}

/// Each object's size.
pub(crate) type Listing = BTreeMap<Name, u64>;

impl Bucket {
    pub fn new(store: Arc<dyn ObjectStore>) -> Self {
        Self { store, root: Path::default(), directory: None, reserve_bytes: 0 }
    }

    /// Takes credentials from the environment. It makes no request, so it works while the storage is away.
    pub fn open(text: &str) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Error::Refused(format!(
                "--archive is not a usable URL: {cause}. Write s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///DIRECTORY"
            ))
        };
        let url = Url::parse(text.trim()).map_err(|error| refuse(&error))?;
        if url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err(refuse(&"it has more than a place; credentials and options go in the environment"));
        }
        let root = Path::from_url_path(url.path()).map_err(|error| refuse(&error))?;
        #[allow(deprecated, reason = "ring is the one provider that builds with only a C compiler")]
        rustls::crypto::ring::default_provider().install_default().ok();
        // The archiver tries again by itself, and meanwhile says why it has to.
        let retry =
            RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(60), ..Default::default() };
        let mut directory = None;
        let store: Arc<dyn ObjectStore> = match url.scheme() {
            "s3" => Arc::new(AmazonS3Builder::from_env().with_url(url).with_retry(retry).build()?),
            "gs" => Arc::new(GoogleCloudStorageBuilder::from_env().with_url(url).with_retry(retry).build()?),
            "az" => Arc::new(MicrosoftAzureBuilder::from_env().with_url(url).with_retry(retry).build()?),
            "file" => {
                directory =
                    Some(url.to_file_path().map_err(|()| refuse(&"a directory takes three slashes"))?);
                Arc::new(LocalFileSystem::new().with_fsync(true))
            }
            other => return Err(refuse(&format_args!("{other}:// is no kind of storage"))),
        };
        Ok(Self { store, root, directory, reserve_bytes: 0 })
    }

    pub(crate) fn folder(&self, name: String) -> Folder {
        Folder { bucket: self.clone(), name }
    }

    /// Our objects under `prefix`, by folder.
    pub(crate) async fn list(&self, prefix: &Path) -> Result<BTreeMap<String, Listing>> {
        let (mut folders, mut objects) = (BTreeMap::<_, Listing>::new(), self.store.list(Some(prefix)));
        while let Some(object) = objects.try_next().await? {
            let parts: Vec<_> = object.location.prefix_match(&self.root).into_iter().flatten().collect();
            if let [folder, kind, rest] = &parts[..]
                && let Some(name) = Name::parse(&format!("{}/{}", kind.as_ref(), rest.as_ref()))
            {
                folders.entry(folder.as_ref().to_owned()).or_default().insert(name, object.size);
            }
        }
        Ok(folders)
    }

    /// Makes the directory, which only its owner may read, and checks that it has room.
    async fn prepare_directory(&self, bytes: usize) -> Result<()> {
        let Some(directory) = self.directory.clone() else { return Ok(()) };
        let reserve_bytes = self.reserve_bytes;
        let prepare = move || {
            let space = DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&directory)
                .and_then(|()| Ok(statvfs(&directory)?));
            let refuse =
                |cause: &dyn std::fmt::Display| Error::Store(format!("{}: {cause}", directory.display()));
            let space = space.map_err(|error| refuse(&error))?;
            let [free, total] =
                [space.f_bavail, space.f_blocks].map(|blocks| blocks.saturating_mul(space.f_frsize));
            let wanted = (bytes as u64 + FREE_BYTES.min(total / 3)).saturating_add(reserve_bytes);
            if free >= wanted { Ok(()) } else { Err(refuse(&"its disk is nearly full")) }
        };
        // A network's file system may hang.
        tokio::task::spawn_blocking(prepare).await.map_err(std::io::Error::from)?
    }

    /// For `file://`: leaves this much more free, because a node on the same disk has been given that reserve.
    pub fn with_reserve(self, reserve_bytes: u64) -> Self {
        Self { reserve_bytes, ..self }
    }
}

impl Folder {
    /// Within the archive.
    pub fn label(&self, name: &dyn std::fmt::Display) -> String {
        format!("{}/{name}", self.name)
    }

    fn path(&self, name: &dyn std::fmt::Display) -> Path {
        self.bucket.root.parts().chain(Path::from(self.label(name)).parts()).collect()
    }

    /// Gives its size.
    pub async fn put(&self, name: Name, format: Level, message: &impl Message) -> Result<usize> {
        let sealed = offload_if_large(message.encoded_len(), || seal(&self.label(&name), format, message));
        let bytes = sealed.len();
        self.bucket.prepare_directory(bytes).await?;
        self.bucket.store.put(&self.path(&name), sealed.into()).await?;
        Ok(bytes)
    }

    pub async fn get<T: Message + Default>(&self, name: Name) -> Result<T> {
        let label = self.label(&name);
        match async { self.bucket.store.get(&self.path(&name)).await?.bytes().await }.await {
            Ok(sealed) => offload_if_large(sealed.len(), || unseal(&label, &sealed)),
            Err(object_store::Error::NotFound { .. }) => Err(Error::Missing(label)),
            Err(error) => Err(error.into()),
        }
    }

    /// `kind` is a subfolder, or empty for all.
    pub async fn list(&self, kind: &str) -> Result<Listing> {
        Ok(self.bucket.list(&self.path(&kind)).await?.remove(&self.name).unwrap_or_default())
    }

    pub async fn delete(&self, names: impl IntoIterator<Item = Name>) -> Result<()> {
        let paths: Vec<_> = names.into_iter().map(|name| Ok(self.path(&name))).collect();
        let mut deleted = self.bucket.store.delete_stream(stream::iter(paths).boxed());
        while let Some(result) = deleted.next().await {
            match result {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
