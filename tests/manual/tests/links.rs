//! Every link between the pages leads to a file, and to a heading if it names one.

#[path = "../pages.rs"]
mod pages;

use std::fs;
use std::path::Path;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

fn links(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let target = |event| match event {
        Event::Start(Tag::Link { dest_url, .. }) => Some(dest_url.to_string()),
        _ => None,
    };
    let events = Parser::new_ext(&text, Options::ENABLE_TABLES);
    events.filter_map(target).collect()
}

/// As GitHub makes them from the headings.
fn anchors(page: &Path) -> Vec<String> {
    let (mut anchors, mut open) = (Vec::new(), None);
    for event in Parser::new(&fs::read_to_string(page).unwrap()) {
        match (event, &mut open) {
            (Event::Start(Tag::Heading { .. }), _) => open = Some(String::new()),
            (Event::Text(part) | Event::Code(part), Some(anchor)) => {
                let part = part.to_lowercase().replace(' ', "-");
                anchor.extend(part.matches(|c: char| c.is_alphanumeric() || "-_".contains(c)));
            }
            (Event::End(TagEnd::Heading(_)), _) => anchors.extend(open.take()),
            _ => {}
        }
    }
    anchors
}

#[test]
fn no_link_is_broken() {
    let mut broken = Vec::new();
    for page in pages::pages() {
        for link in links(&page).iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file = match file {
                "" => page.clone(),
                _ => page.with_file_name(file),
            };
            if !file.exists() || !anchor.is_empty() && !anchors(&file).contains(&anchor.into()) {
                broken.push(format!("{}: {link}", page.file_name().unwrap().display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_lists_every_page_of_the_manual() {
    let listed = links(&pages::root().join("README.md"));
    let unlisted = Vec::from_iter(pages::pages().filter_map(|page| {
        let path = page.strip_prefix(pages::root()).unwrap().to_str().unwrap();
        (path.starts_with("docs/") && !listed.contains(&path.into())).then(|| path.to_owned())
    }));
    assert!(unlisted.is_empty(), "{unlisted:#?}");
}
