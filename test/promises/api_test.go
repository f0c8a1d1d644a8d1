package promises

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// root is today's tree.
const root = "../.."

// facts is a set of statements about a tree. Today's may have more than a
// release's, but must have all of those.
type facts map[string]bool

func (f facts) add(format string, args ...any) { f[fmt.Sprintf(format, args...)] = true }

// stillHold gathers facts from a release's tree and from today's, and compares them.
func stillHold(t *testing.T, gather func(t *testing.T, tree string) facts) {
	Each(t, func(t *testing.T, release Release) {
		source, err := release.Source(root)
		Must(t, err)
		released, today := gather(t, source), gather(t, root)
		if len(released) == 0 {
			t.Fatal("found nothing to compare")
		}
		for _, fact := range slices.Sorted(maps.Keys(released)) {
			if !today[fact] {
				t.Errorf("no longer true: %s", fact)
			}
		}
		t.Logf("%d facts of the release, and %d of today's tree", len(released), len(today))
	})
}

func TestImportPathsStay(t *testing.T) {
	stillHold(t, func(t *testing.T, tree string) facts {
		list, err := run(tree, "go", "list", "-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./...")
		Must(t, err)
		found := facts{}
		for _, path := range strings.Fields(list) {
			if !strings.Contains(path, "/internal/") && !strings.Contains(path, "/test/") {
				found.add("package %s exists", path)
			}
		}
		return found
	})
}

// This covers the fields that a running daemon shows only on rare days, or only
// on real adapters, and those of the control protocol.
func TestJSONNamesStay(t *testing.T) {
	tag := regexp.MustCompile("`json:\"(\\w+)")
	stillHold(t, func(t *testing.T, tree string) facts {
		found := facts{}
		Must(t, fs.WalkDir(os.DirFS(tree), ".", func(path string, _ fs.DirEntry, err error) error {
			if err != nil || filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") || strings.HasPrefix(path, "test/") {
				return err
			}
			text, err := os.ReadFile(filepath.Join(tree, path))
			for _, match := range tag.FindAllSubmatch(text, -1) {
				found.add("a JSON field is named %s", match[1])
			}
			return err
		}))
		return found
	})
}

// x/exp's apidiff does not look inside a type that has moved behind an alias, and
// most of ours have.
func TestExportedAPIStays(t *testing.T) {
	stillHold(t, func(t *testing.T, tree string) facts {
		api := surface{facts{}, map[*types.Named]bool{}}
		for _, pkg := range load(t, tree, "ipoibd/ipoib", "ipoibd/client") {
			for _, name := range pkg.Scope().Names() {
				if object := pkg.Scope().Lookup(name); object.Exported() {
					api.addObject(pkg.Name()+"."+name, object)
				}
			}
		}
		return api.facts
	})
}

// load reads packages' types from what the compiler wrote.
func load(t *testing.T, tree string, paths ...string) (packages []*types.Package) {
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		file, err := run(tree, "go", "list", "-export", "-f", "{{.Export}}", path)
		if err != nil {
			return nil, err
		}
		return os.Open(file)
	})
	for _, path := range paths {
		pkg, err := compiled.Import(path)
		Must(t, err)
		packages = append(packages, pkg)
	}
	return packages
}

// surface gathers what another program can depend on. Our own types go by their
// bare names, so that one may move to another package and leave an alias.
type surface struct {
	facts
	seen map[*types.Named]bool
}

func (s surface) addObject(name string, object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		s.add("const %s %s = %s", name, s.spell(object.Type()), object.Val().ExactString())
	case *types.TypeName:
		s.add("type %s is %s", name, s.spell(object.Type()))
	case *types.Var:
		s.add("var %s %s", name, s.spell(object.Type()))
	default:
		s.add("%s is a %s", name, s.spell(object.Type()))
	}
}

// spell writes a type without its aliases and parameter names, and adds the facts
// of each of our types that it meets.
func (s surface) spell(t types.Type) string {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		if pkg := t.Obj().Pkg(); pkg == nil || !strings.HasPrefix(pkg.Path(), "ipoibd/") {
			return t.String()
		}
		s.addNamed(t)
		return t.Obj().Name()
	case *types.Pointer:
		return "*" + s.spell(t.Elem())
	case *types.Slice:
		return "[]" + s.spell(t.Elem())
	case *types.Array:
		return fmt.Sprintf("[%d]%s", t.Len(), s.spell(t.Elem()))
	case *types.Map:
		return fmt.Sprintf("map[%s]%s", s.spell(t.Key()), s.spell(t.Elem()))
	case *types.Chan:
		return map[types.ChanDir]string{types.SendRecv: "chan ", types.SendOnly: "chan<- ", types.RecvOnly: "<-chan "}[t.Dir()] + s.spell(t.Elem())
	case *types.Signature:
		return "func" + s.spellTuple(t.Params(), t.Variadic()) + " " + s.spellTuple(t.Results(), false)
	case *types.Interface:
		// A method more would break a program that implements it, so this is one fact.
		var methods []string
		for method := range t.Methods() {
			methods = append(methods, method.Name()+" "+s.spell(method.Type()))
		}
		return "interface{" + strings.Join(methods, "; ") + "}"
	default:
		return t.String()
	}
}

func (s surface) spellTuple(tuple *types.Tuple, variadic bool) string {
	var parts []string
	for v := range tuple.Variables() {
		parts = append(parts, s.spell(v.Type()))
	}
	if variadic {
		parts[len(parts)-1] += "..."
	}
	return "(" + strings.Join(parts, ", ") + ")"
}

func (s surface) addNamed(t *types.Named) {
	if s.seen[t] {
		return
	}
	s.seen[t] = true
	name := t.Obj().Name()
	if types.Comparable(t) {
		s.add("%s is comparable", name)
	}
	if structure, ok := t.Underlying().(*types.Struct); ok {
		for i := range structure.NumFields() {
			if field := structure.Field(i); field.Exported() {
				s.add("field %s.%s %s, in JSON %q", name, field.Name(), s.spell(field.Type()), reflect.StructTag(structure.Tag(i)).Get("json"))
			}
		}
	} else {
		s.add("%s is defined as %s", name, s.spell(t.Underlying()))
	}
	for receiver, set := range map[string]types.Type{name: t, "(*" + name + ")": types.NewPointer(t)} {
		for method := range types.NewMethodSet(set).Methods() {
			if method.Obj().Exported() {
				s.add("method %s.%s %s", receiver, method.Obj().Name(), s.spell(method.Type()))
			}
		}
	}
}
