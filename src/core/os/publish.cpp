#include "core/os/publish.h"

#include <set>

#include "core/error.h"
#include "core/os/folders.h"

// No system call renames several files at once, and the folder itself cannot be swapped: it may be a mount
// point or a working directory. So each name first becomes a symbolic link through .TAG.current, itself a
// link to .TAG.old, which holds hard links to the old files. One rename points .TAG.current at .TAG.new, and
// then the files take their links' places.
namespace lathe {
namespace {

namespace fs = std::filesystem;

bool means_no_links(const std::error_code& error) {
  using enum std::errc;
  return error == operation_not_permitted || error == operation_not_supported || error == permission_denied ||
         error == function_not_supported || error == cross_device_link;
}

std::set<Path> files_below(const Path& folder) {
  std::set<Path> names;
  if (!fs::exists(folder)) return names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

class Publication {
 public:
  explicit Publication(const FileGroup& group)
      : names_(group.names),
        folder_(group.folder.empty() ? "." : group.folder),
        new_(folder_ / fmt::format(".{}.new", group.tag)),
        old_(Path(new_).replace_extension("old")),
        current_(Path(new_).replace_extension("current")),
        link_(Path(new_).replace_extension("link")) {}

  const Path& staging() const { return new_; }

  bool has_switched() const {
    std::error_code absent;
    return fs::is_symlink(current_, absent) ? fs::read_symlink(current_) == new_.filename()
                                            : fs::exists(current_, absent);
  }

  void switch_to_new() const {
    std::set<Path> names = files_below(new_);
    for (const Path& name : names) fs::create_directories((folder_ / name).parent_path());
    for (const Path& name : names_) {
      if (fs::exists(folder_ / name)) names.insert(name);
    }
    if (!link_old(names)) {
      fs::rename(new_, current_);
      fs::remove(folder_ / names_.front());
      for (const Path& name : names) fs::remove(folder_ / name);
      return;
    }
    for (const Path& name : names) point(folder_ / name, target_of(name));
    sync_folder(folder_);
    point(current_, new_.filename());
    sync_folder(folder_);
  }

  // Leaves plain files: the new ones after the switch, and the old ones before it. It can be repeated.
  void settle() const {
    if (fs::is_symlink(current_)) {
      std::set<Path> names = files_below(new_);
      names.merge(files_below(old_));
      for (const Path& name : names) {
        if (!fs::is_symlink(folder_ / name) || fs::read_symlink(folder_ / name) != target_of(name)) continue;
        if (fs::exists(current_ / name)) {
          fs::rename(current_ / name, folder_ / name);
        } else {
          fs::remove(folder_ / name);
        }
      }
    } else if (std::set<Path> names = files_below(current_); names.erase(names_.front())) {
      fs::remove(folder_ / names_.front());
      for (const Path& name : names) fs::rename(current_ / name, folder_ / name);
      fs::rename(current_ / names_.front(), folder_ / names_.front());
    }
    sync_folder(folder_);
    for (const Path& path : {link_, old_, new_, current_}) fs::remove_all(path);
  }

 private:
  Path target_of(const Path& name) const {
    return (current_.filename() / name).lexically_relative(name.parent_path());
  }

  void point(const Path& link, const Path& target) const {
    fs::create_symlink(target, link_);
    fs::rename(link_, link);
  }

  // False if the file system has no links.
  bool link_old(const std::set<Path>& names) const {
    try {
      for (const Path& name : names) {
        const Path file = folder_ / name, kept = old_ / name;
        if (!fs::exists(file)) continue;
        if (fs::is_directory(file)) fail_input("{}: is a folder. Move it away.", file.string());
        fs::create_directories(kept.parent_path());
        fs::is_symlink(file) ? fs::create_symlink(fs::canonical(file), kept)
                             : fs::create_hard_link(file, kept);
      }
      sync_folder(old_);
      fs::create_symlink(old_.filename(), current_);
      return true;
    } catch (const fs::filesystem_error& error) {
      if (!means_no_links(error.code())) throw;
      return false;
    }
  }

  const std::vector<Path>& names_;
  const Path folder_, new_, old_, current_, link_;
};

}  // namespace

void publish(const FileGroup& group, const std::function<void(const Path& folder)>& write) {
  const Publication publication(group);
  if (!FolderLock(publication.staging(), 0).is_held())
    fail_input("{}: another process is saving there. Choose another --out.", group.folder.string());
  try {
    if (!group.folder.empty()) make_folder(group.folder);
    publication.settle();
    fs::create_directory(publication.staging());
    const FolderLock lock(publication.staging(), 0);
    try {
      write(publication.staging());
      publication.switch_to_new();
    } catch (...) {
      publication.settle();
      throw;
    }
    publication.settle();
  } catch (const fs::filesystem_error& error) {
    fail("{}: cannot write: {}.", (group.folder / group.names.front()).string(), error.code().message());
  }
}

bool is_half_published(const FileGroup& group) { return Publication(group).has_switched(); }

void finish_publishing(const FileGroup& group) { Publication(group).settle(); }

}  // namespace lathe
