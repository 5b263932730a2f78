/* Listing a directory in sorted pages.
 *
 * Sorting takes a scan of the whole directory. One scan keeps as many of the next names as fit in a
 * budget, and that listing is cached for the pages that follow. */
#include "init.h"

#include <malloc.h>

enum {
    ENTRIES_PER_STEP = 2048,
    NAME_OVERHEAD = 32,
    MAX_LISTING_BYTES = 8 << 20,
    /* While all listings together exceed the budget, each keeps only the guaranteed size. */
    BUDGET_BYTES = 16 << 20,
    GUARANTEED_BYTES = 512 << 10,
    CACHE_SLOTS = 4,
    CACHE_MS = 30000,
    MAX_PAGE_BYTES = MAX_RESPONSE_BYTES - 2 * PATH_MAX,
};

struct listing {
    dev_t device;
    ino_t inode;
    char **names;
    size_t count, capacity, bytes;
    size_t position;   /* The names before this have been sent. */
    bool is_truncated; /* Whether names from `limit` on were left out. */
    char limit[NAME_MAX + 1];
    int64_t expiry;
};

struct page {
    DIR *directory;
    struct listing *listing;
    bool is_scanning;
    int64_t size;
    char after[NAME_MAX + 1];
};

static struct listing *cache[CACHE_SLOTS];
static size_t total_bytes;

static void truncate_names(struct listing *listing, size_t count) {
    while (listing->count > count) {
        char *name = listing->names[--listing->count];
        listing->bytes -= strlen(name) + NAME_OVERHEAD;
        total_bytes -= strlen(name) + NAME_OVERHEAD;
        free(name);
    }
}

static void free_listing(struct listing **listing) {
    if (!*listing)
        return;
    truncate_names(*listing, 0);
    free((*listing)->names);
#ifdef __GLIBC__
    if ((*listing)->capacity > ENTRIES_PER_STEP)
        malloc_trim(0); /* glibc would keep the names' memory from the sandbox. */
#endif
    free(*listing);
    *listing = NULL;
}

void expire_listings(void) {
    for (int i = 0; i < CACHE_SLOTS; i++)
        if (cache[i] && is_due(cache[i]->expiry))
            free_listing(&cache[i]);
}

static void cache_listing(struct listing *listing) {
    int slot = 0;
    for (int i = 1; i < CACHE_SLOTS && cache[slot]; i++)
        if (!cache[i] || cache[i]->expiry < cache[slot]->expiry)
            slot = i;
    free_listing(&cache[slot]);
    listing->expiry = running_time() + CACHE_MS;
    cache[slot] = listing;
}

/* Remove and return the cached listing whose last page ended at the name `after`, if any. */
static struct listing *take_cached(const struct stat *status, const char *after) {
    for (int i = 0; i < CACHE_SLOTS; i++) {
        struct listing *listing = cache[i];
        if (listing && listing->device == status->st_dev && listing->inode == status->st_ino &&
            !strcmp(listing->names[listing->position - 1], after)) {
            cache[i] = NULL;
            return listing;
        }
    }
    return NULL;
}

static void sort_names(struct listing *listing) {
    if (listing->count)
        qsort(listing->names, listing->count, sizeof *listing->names, compare_names);
}

static void add_name(struct listing *listing, const char *name) {
    if (listing->is_truncated && strcmp(name, listing->limit) >= 0)
        return;
    if (listing->count == listing->capacity) {
        listing->capacity = MAX(64, 2 * listing->capacity);
        listing->names =
            check_allocation(realloc(listing->names, listing->capacity * sizeof *listing->names));
    }
    listing->names[listing->count++] = check_allocation(strdup(name));
    listing->bytes += strlen(name) + NAME_OVERHEAD;
    total_bytes += strlen(name) + NAME_OVERHEAD;
    if (listing->bytes > (total_bytes > BUDGET_BYTES ? GUARANTEED_BYTES : MAX_LISTING_BYTES)) {
        size_t kept = listing->count * 2 / 3;
        sort_names(listing);
        snprintf(listing->limit, sizeof listing->limit, "%s", listing->names[kept]);
        listing->is_truncated = true;
        truncate_names(listing, kept);
    }
}

static DIR *open_directory(const char *path) {
    struct location file;
    bool exists = locate_existing(path, FOLLOW_LAST | TO_READ, &file);
    int fd = exists ? open_location(&file, O_RDONLY | O_DIRECTORY) : -1;
    close_fd(&file.directory);
    return fd < 0 ? NULL : check_allocation(fdopendir(fd));
}

static void open_list(struct call *call, struct reader *request) {
    struct page *page = call->state = NEW(struct page);
    const char *path = take_string(request);
    snprintf(page->after, sizeof page->after, "%s", take_string(request));
    page->size = take_number(request);
    struct stat status;
    if (!(page->directory = open_directory(path)) || fstat(dirfd(page->directory), &status) < 0) {
        fail_call(call, CAUSE_FILE, errno);
    } else if (!(page->listing = take_cached(&status, page->after))) {
        page->listing = NEW(struct listing);
        page->listing->device = status.st_dev;
        page->listing->inode = status.st_ino;
        page->is_scanning = true;
    }
}

static void step_scan(struct call *call) {
    struct page *page = call->state;
    wake_in(0);
    for (int i = 0; i < ENTRIES_PER_STEP; i++) {
        errno = 0;
        struct dirent *entry = readdir(page->directory);
        if (!entry) {
            if (errno && errno != EINTR)
                fail_call(call, CAUSE_FILE, errno);
            else if (!(page->is_scanning = errno == EINTR))
                sort_names(page->listing);
            return;
        }
        const char *name = entry->d_name;
        if (!is_dot_entry(name) && strcmp(name, page->after) > 0)
            add_name(page->listing, name);
    }
}

/* Send the name after which the next page starts, or "", and then the files. */
static void send_page(struct call *call) {
    struct page *page = call->state;
    struct listing *listing = page->listing;
    struct buffer files = {0};
    int64_t count = 0;
    const char *last = "";
    while (listing->position < listing->count && count < page->size && files.end < MAX_PAGE_BYTES) {
        struct stat status;
        last = listing->names[listing->position++];
        if (fstatat(dirfd(page->directory), last, &status, AT_SYMLINK_NOFOLLOW) == 0) {
            put_file(&files, &status, dirfd(page->directory), last);
            count++;
        }
    }
    bool has_names = listing->position < listing->count;
    struct buffer *frame = begin_frame(call, FRAME_DONE);
    put_string(frame, has_names || listing->is_truncated ? last : "");
    put_number(frame, count);
    if (count)
        put_bytes(frame, files.data, files.end);
    end_frame();
    buffer_free(&files);
    if (has_names && listing->position) {
        cache_listing(listing);
        page->listing = NULL;
    }
}

static void step_list(struct call *call) {
    if (((struct page *)call->state)->is_scanning)
        step_scan(call);
    else
        send_page(call);
}

static void close_list(struct call *call) {
    struct page *page = call->state;
    if (page->directory)
        closedir(page->directory);
    free_listing(&page->listing);
}

const struct handler list_files_handler = {open_list, step_list, close_list, true};
