/* Takes values out of a tree, and says what is wrong with them. */
#include <string.h>

#include "base/json.h"
#include "base/parse.h"

void mscc_json_locate_error(const mscc_json *value) {
    if (!*value->origin) return;
    mscc_set_error("%s:%u:%u: %s", value->origin, value->line, value->column, mscc_last_error());
}

const mscc_json *mscc_json_member(const mscc_json *object, const char *key) {
    MSCC_FOR_ITEMS (member, object) {
        if (member->key && strcmp(member->key, key) == 0) return member;
    }
    return NULL;
}

mscc_status mscc_json_expect_keys(const mscc_json *value, const char *keys) {
    if (value->kind != MSCC_JSON_OBJECT)
        return mscc_json_fail(value, "this should be an object with %s", keys);
    MSCC_FOR_ITEMS (member, value) {
        if (mscc_position_in(member->key, keys, false) < 0 && strcmp(member->key, "note") != 0)
            return mscc_json_fail(member, "the key \"%.64s\" is none of %s", member->key, keys);
        if (mscc_json_member(value, member->key) != member)
            return mscc_json_fail(member, "\"%s\" is given twice", member->key);
    }
    return MSCC_OK;
}

static mscc_status find(const mscc_json **value, const char *key) {
    const mscc_json *object = *value;
    if (!key || (*value = mscc_json_member(object, key))) return MSCC_OK;
    return mscc_json_fail(object, "this lacks \"%s\"", key);
}

static const char *name_of(const mscc_json *value) {
    return value->key ? value->key : "this";
}

mscc_status mscc_json_list(const mscc_json *value, const char *key, uint32_t most,
                           const mscc_json **list) {
    MSCC_TRY(find(&value, key));
    *list = value;
    if (value->kind == MSCC_JSON_ARRAY && value->count >= 1 && value->count <= most) return MSCC_OK;
    if (most == MSCC_ANY_LENGTH)
        return mscc_json_fail(value, "%s must be a list that is not empty", name_of(value));
    return mscc_json_fail(value, "%s must be a list of 1 to %u items", name_of(value), most);
}

mscc_status mscc_json_string(const mscc_json *value, const char *key, const char **text) {
    MSCC_TRY(find(&value, key));
    *text = value->text;
    return *text ? MSCC_OK : mscc_json_fail(value, "%s must be a string", name_of(value));
}

mscc_status mscc_json_choice(const mscc_json *value, const char *key, const char *choices,
                             int *position) {
    MSCC_TRY(find(&value, key));
    *position = value->text ? mscc_position_in(value->text, choices, false) : -1;
    if (*position >= 0) return MSCC_OK;
    return mscc_json_fail(value, "%s must be one of %s", name_of(value), choices);
}

mscc_status mscc_json_whole(const mscc_json *value, const char *key, int least, int most,
                            int *whole) {
    MSCC_TRY(find(&value, key));
    if (value->kind != MSCC_JSON_WHOLE || value->whole < least || value->whole > most) {
        return mscc_json_fail(value, "%s must be a whole number from %d to %d", name_of(value),
                              least, most);
    }
    *whole = (int)value->whole;
    return MSCC_OK;
}
