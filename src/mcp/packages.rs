//! Offers the instruction skills through MCP's skills extension, which calls them skills too. Here each is a *package*,
//! whose files are resources under `skill://NAME/`.

use std::{io, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rmcp::{
    ErrorData,
    model::{
        self, PaginatedRequestParams, ReadResourceResult, Resource, ResourceContents, SKILL_MD, SkillFrontmatter,
        SkillResource, SkillResources,
    },
};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{
    client::{Client, internal, protocol_error},
    message::SetAside,
};
use crate::{
    builtin,
    call::{Call, DryRunMode},
    catalog::access,
    gateway::Gateway,
    runtime::instructions::bundled_files,
    skill::{
        Language, Run, Skill,
        export::{ExportedManifest, package_names},
        manifest::is_manifest_name,
    },
    task::blocking,
    text::clip,
};

const SCHEME: &str = "skill://";
/// The most that the extension asks a client to take in one package.
const MAX_FILES: usize = 512;
const MAX_BYTES: u64 = 16 * 1024 * 1024;
/// A page of either list ends with the package that takes it to this many files.
const PAGE_FILES: usize = 2000;
/// The cache has the digests of this many files.
const CACHED_FILES: u64 = 20_000;
/// A file that is read is in memory as it is, as text or base64, and in the reply with its escapes.
const FILE_COPIES: usize = 4;
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// Keeps the digests of the packages that have been asked for, by revision and name. `None` is one that is too large.
#[derive(Clone)]
pub struct Packages(moka::sync::Cache<(String, String), Option<Arc<Package>>>);

pub struct Package {
    name: String,
    front_matter: Map<String, Value>,
    /// `SKILL.md` is the first.
    files: Vec<ListedFile>,
}

struct ListedFile {
    path: String,
    size: u64,
    digest: String,
}

/// A package that the caller may use.
#[derive(Clone)]
struct Offer {
    name: String,
    skill: Arc<Skill>,
    max_nesting: usize,
}

impl Default for Packages {
    fn default() -> Self {
        let weigh = |_: &_, package: &Option<Arc<Package>>| package.as_ref().map_or(1, |it| it.files.len() as u32);
        Self(moka::sync::Cache::builder().max_capacity(CACHED_FILES).weigher(weigh).build())
    }
}

impl Packages {
    /// One page of the packages that the URL's options leave, and the cursor of the next.
    pub async fn page(
        &self,
        gateway: &Gateway,
        client: &Client,
        page: Option<PaginatedRequestParams>,
    ) -> Result<(Vec<Arc<Package>>, Option<String>), ErrorData> {
        let (selection, first) = (client.options.selection().map_err(protocol_error)?, page.and_then(|it| it.cursor));
        let is_listed = |Offer { name, skill, .. }: &Offer| {
            let is_named = |names: &Vec<String>| names.contains(&skill.name) || names.contains(&skill.tool_name);
            first.as_ref().is_none_or(|first| name >= first)
                && selection.names.iter().all(is_named)
                && selection.rules.allows(skill)
        };
        let (mut packages, mut files) = (Vec::new(), 0);
        for offer in offers(gateway, client).await.into_iter().filter(is_listed) {
            if files >= PAGE_FILES {
                return Ok((packages, Some(offer.name)));
            }
            packages.extend(self.describe(offer).await.inspect(|package| files += package.files.len()));
        }
        Ok((packages, None))
    }

    pub async fn entry(&self, gateway: &Gateway, client: &Client, uri: &str) -> Result<model::Skill, ErrorData> {
        let (_, package, _) = self.find(gateway, client, uri).await?;
        Some(package.entry()).filter(|entry| entry.uri == uri).ok_or_else(|| not_found(uri))
    }

    pub async fn read(&self, gateway: &Gateway, client: &Client, uri: &str) -> Result<ReadResourceResult, ErrorData> {
        let (offer, package, position) = self.find(gateway, client, uri).await?;
        let ListedFile { path, size, .. } = &package.files[position];
        // As a dry run of the tool that reads the same file, the read passes the guards and gets a record.
        let call = Call {
            dry_run: DryRunMode::Always,
            reason: Some("MCP resources/read".into()),
            ..Call::new(builtin::READ_FILE, json!({"skill": offer.skill.name, "path": path}))
        };
        gateway.calls.invoke(&client.origin, call).await.error.map(protocol_error).map_or(Ok(()), Err)?;

        let memory = gateway.memory.for_caller(&client.origin.caller.name);
        let memory = memory.reserve(*size as usize * FILE_COPIES).await.map_err(|it| protocol_error(it.into()))?;
        let (path, uri) = (path.clone(), uri.to_owned());
        let read = move || -> io::Result<_> {
            Ok(match String::from_utf8(offer.content(&path)?) {
                Ok(text) => ResourceContents::text(text, uri).with_mime_type(media_type(&path).unwrap_or("text/plain")),
                Err(error) => ResourceContents::blob(BASE64_STANDARD.encode(error.as_bytes()), uri)
                    .with_mime_type(media_type(&path).unwrap_or("application/octet-stream")),
            })
        };
        let contents = blocking(read).await.map_err(internal)?;
        client.call.lock().unwrap().result = Some(SetAside::new(None, Default::default(), memory));
        Ok(ReadResourceResult::new(vec![contents]))
    }

    /// The package that has a resource, and the resource's position among its files.
    async fn find(
        &self,
        gateway: &Gateway,
        client: &Client,
        uri: &str,
    ) -> Result<(Offer, Arc<Package>, usize), ErrorData> {
        let find = async {
            let (name, path) = uri.strip_prefix(SCHEME)?.split_once('/')?;
            let path = percent_decode_str(path).decode_utf8().ok()?;
            let offer = offers(gateway, client).await.into_iter().find(|offer| offer.name == name)?;
            let package = self.describe(offer.clone()).await?;
            let position = package.files.iter().position(|file| file.path == path)?;
            Some((offer, package, position))
        };
        find.await.ok_or_else(|| not_found(uri))
    }

    /// A package that cannot be offered is logged and left out, so that it does not cost the others their list.
    async fn describe(&self, offer: Offer) -> Option<Arc<Package>> {
        let (cache, key) = (self.0.clone(), (offer.skill.revision.clone(), offer.name.clone()));
        if let Some(known) = cache.get(&key) {
            return known;
        }
        blocking(move || {
            let described = cache.try_get_with(key, || Package::read(&offer));
            described
                .inspect_err(|error| tracing::warn!(skill = offer.skill.name, %error, "a package cannot be read"))
                .ok()?
        })
        .await
    }
}

/// The packages that the caller may use, sorted by name. Their names are the same for every caller.
async fn offers(gateway: &Gateway, client: &Client) -> Vec<Offer> {
    let (catalog, max_nesting) =
        (gateway.loader.loaded().await.for_caller(&client.origin.caller), gateway.config.limits.nesting);
    let skills: Vec<_> = catalog.serving().filter(|skill| matches!(skill.run, Run::Instructions(_))).collect();
    let names = package_names(&skills.iter().map(|skill| skill.tool_name.as_str()).collect::<Vec<_>>());
    // A client that had the files of a skill would use them without an approval, and whatever a policy says.
    let is_offered = |skill: &Skill| {
        access::may_call(&client.origin.caller, skill) && !gateway.calls.rules.may_stop(skill, &client.origin)
    };
    let offered = names.into_iter().zip(skills).filter(|(_, skill)| is_offered(skill));
    let mut offers: Vec<_> = offered.map(|(name, skill)| Offer { name, skill: skill.clone(), max_nesting }).collect();
    offers.sort_by(|a, b| a.name.cmp(&b.name));
    offers.dedup_by(|a, b| a.name == b.name);
    offers
}

impl Offer {
    fn manifest(&self) -> io::Result<ExportedManifest> {
        let Skill { run: Run::Instructions(body), snapshot, .. } = &*self.skill else {
            unreachable!("only instruction skills are offered")
        };
        let file = snapshot.files.iter().find(|file| file.eq_ignore_ascii_case(SKILL_MD));
        let written =
            file.map(|file| std::fs::read_to_string(snapshot.dir.join(file))).transpose()?.unwrap_or_default();
        Ok(ExportedManifest::new(&self.skill, &self.name, body, &written, self.max_nesting))
    }

    fn content(&self, path: &str) -> io::Result<Vec<u8>> {
        if path == SKILL_MD {
            Ok(self.manifest()?.text.into())
        } else {
            std::fs::read(self.skill.snapshot.dir.join(path))
        }
    }
}

impl Package {
    fn read(offer: &Offer) -> io::Result<Option<Arc<Self>>> {
        let ExportedManifest { front_matter, text } = offer.manifest()?;
        let describe = |path: &str, content: &[u8]| {
            let digest = format!("sha256:{}", hex::encode(Sha256::digest(content)));
            ListedFile { path: path.into(), size: content.len() as u64, digest }
        };
        let (mut files, mut bytes) = (vec![describe(SKILL_MD, text.as_bytes())], text.len() as u64);
        for path in own_files(&offer.skill) {
            bytes += offer.skill.snapshot.dir.join(path).metadata()?.len();
            if files.len() == MAX_FILES || bytes > MAX_BYTES {
                let skill = &offer.skill.name;
                tracing::warn!(
                    skill,
                    "a package of more than {MAX_FILES} files or 16 MiB is offered over MCP only as a tool"
                );
                return Ok(None);
            }
            files.push(describe(path, &offer.content(path)?));
        }
        Ok(Some(Arc::new(Self { name: offer.name.clone(), front_matter, files })))
    }

    /// The package as `skills/list` and `skills/get` give it.
    pub fn entry(&self) -> model::Skill {
        let mut front_matter = SkillFrontmatter::new(&self.name, self.description());
        front_matter.extra = self.front_matter.clone();
        front_matter.extra.retain(|key, _| key != "name" && key != "description");
        let files = self.files.iter().map(|file| SkillResource::new(self.uri(&file.path), &file.digest, file.size));
        model::Skill::new(self.uri(SKILL_MD), front_matter, SkillResources::Files(files.collect()))
    }

    pub fn resources(&self) -> impl Iterator<Item = Resource> {
        self.files.iter().map(|ListedFile { path, size, .. }| {
            let mut resource = match &**path {
                SKILL_MD => Resource::new(self.uri(path), &self.name).with_description(self.description()),
                _ => Resource::new(self.uri(path), format!("{}/{path}", self.name)),
            };
            resource.mime_type = media_type(path).map(String::from);
            resource.with_size(*size)
        })
    }

    fn description(&self) -> &str {
        self.front_matter["description"].as_str().unwrap_or_default()
    }

    fn uri(&self, path: &str) -> String {
        format!("{SCHEME}{}/{}", self.name, utf8_percent_encode(path, ESCAPED_IN_PATH))
    }
}

/// The files beside `SKILL.md`. A skill inside the package has guards and callers of its own, so its directory is left
/// out. So is a name with a backslash, which clients refuse because it would be a path on Windows.
fn own_files(skill: &Skill) -> impl Iterator<Item = &str> {
    let manifests =
        skill.snapshot.files.iter().filter_map(|file| file.rsplit_once('/')).filter(|(_, name)| is_manifest_name(name));
    let inner_skills: Vec<_> = manifests.map(|(dir, _)| format!("{dir}/")).collect();
    bundled_files(skill)
        .filter(move |path| !path.contains('\\') && !inner_skills.iter().any(|dir| path.starts_with(dir)))
}

/// The library takes a TypeScript file for a video, which has the same extension.
fn media_type(path: &str) -> Option<&'static str> {
    mime_guess::from_path(path).first_raw().filter(|_| !Language::is_typescript(path))
}

/// A package that the caller may not use gives the same error as one that does not exist.
fn not_found(uri: &str) -> ErrorData {
    let uri = clip(uri, 500);
    ErrorData::invalid_params(
        format!("There is no resource `{uri}`. `resources/list` lists them."),
        Some(json!({"uri": uri})),
    )
}
